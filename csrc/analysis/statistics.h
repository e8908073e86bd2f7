// Statistics that outliers cannot move far.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace stepwatch {

// These two are NaN if there are no values.
double Median(std::span<const float> values);
double Quantile(std::span<const float> values, double share);
inline double LowerMedian(std::span<const float> values) { return Quantile(values, 0.499); }

// The 50th, 90th and 99th. Reorders the values, of which there must be some.
std::array<double, 3> Percentiles(std::span<float> values);

// A standard deviation, from the median deviation.
double MedianSigma(std::span<const float> values);
// A standard deviation about `centre`, with the furthest twentieth pulled in. Unlike the median
// deviation, it sees a second mode, as when one batch in five is long.
double Spread(std::span<const float> values, double centre);
// A mean in which no value counts as over two sigmas from `centre`. It is nearly as sharp as the
// plain mean, where the median needs half as many steps again.
double Level(std::span<const float> values, double centre, double sigma);
// A mean in which the two highest values count as the third, so that no one-off can carry it.
template <class Items, class Value = std::identity>
double CappedMean(const Items& items, Value value_of = {}) {
  double sum = 0;
  float first = 0;  // none may be negative
  float second = 0;
  float third = 0;
  for (const auto& item : items) {
    const float value = std::invoke(value_of, item);
    sum += value;
    third = std::max(third, std::min(second, value));
    second = std::max(second, std::min(first, value));
    first = std::max(first, value);
  }
  const auto count = static_cast<double>(std::size(items));
  if (count < 3) return count < 2 ? first : second;
  // Anew where a one-off dwarfs the rest, since those are then lost in the sum.
  if (first > 1e6 * third) {
    sum = 0;
    for (const auto& item : items) sum += std::min<float>(std::invoke(value_of, item), third);
    return sum / count;
  }
  return (sum - first - second + 2.0 * third) / count;
}
// Around each value, of up to `reach` on either side.
std::vector<float> RunningMedian(std::span<const float> values, size_t reach);

// Taken from differences between steps, so that a change of level is not mistaken for it.
struct Noise {
  double sigma = 0;
  double persistence = 1;  // by which a mean is less sure, since steps in a row are alike
};
// NaNs are left out. `samples` counts the independent values in `series`.
Noise NoiseOf(std::span<const std::vector<float>> series, size_t samples);

// Up to `most` of the indices below `count`, in order, with no stride that a layout could share.
std::vector<size_t> SampleOf(size_t count, size_t most);

}  // namespace stepwatch
