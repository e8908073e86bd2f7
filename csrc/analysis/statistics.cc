#include "analysis/statistics.h"

#include <algorithm>

#include <cmath>
#include <limits>
#include <numbers>

#include "record/event.h"

namespace stepwatch {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Partitions without branches: on noise, std::nth_element mispredicts every other comparison.
// Afterwards no earlier value is higher than the one at `index`.
float Select(std::span<float> values, size_t index) {
  for (int rounds = 0; values.size() > 3 && rounds < 48; ++rounds) {
    const float first = values.front();
    const float last = values.back();
    const float pivot =
        std::clamp(values[values.size() / 2], std::min(first, last), std::max(first, last));
    size_t lower = 0;
    for (float& value : values) {
      const bool is_lower = value < pivot;
      std::swap(value, values[lower]);
      lower += static_cast<size_t>(is_lower);
    }
    if (lower == 0) break;  // many equal values
    if (index < lower) {
      values = values.first(lower);
    } else {
      values = values.subspan(lower);
      index -= lower;
    }
  }
  std::ranges::nth_element(values, values.begin() + static_cast<ptrdiff_t>(index));
  return values[index];
}

std::span<float> Scratch(std::span<const float> values) {
  thread_local std::vector<float> scratch;
  scratch.assign(values.begin(), values.end());
  return scratch;
}

std::vector<float> Distances(std::span<const std::vector<float>> series, size_t lag) {
  std::vector<float> distances;
  for (const std::vector<float>& values : series) {
    for (size_t i = lag; i < values.size(); ++i) {
      const float distance = std::abs(values[i] - values[i - lag]);
      if (!std::isnan(distance)) distances.push_back(distance);
    }
  }
  return distances;
}

}  // namespace

double Median(std::span<const float> values) {
  if (values.empty()) return kNaN;
  const std::span<float> scratch = Scratch(values);
  const double upper = Select(scratch, values.size() / 2);
  if (values.size() % 2 == 1) return upper;
  return (upper + std::ranges::max(scratch.first(values.size() / 2))) / 2;
}

double Quantile(std::span<const float> values, double share) {
  if (values.empty()) return kNaN;
  return Select(Scratch(values), std::lround(share * static_cast<double>(values.size() - 1)));
}

std::array<double, 3> Percentiles(std::span<float> values) {
  std::array<double, 3> percentiles = {0.5, 0.9, 0.99};
  size_t skipped = 0;
  for (double& percentile : percentiles) {
    const size_t index = std::lround(percentile * static_cast<double>(values.size() - 1));
    percentile = Select(values.subspan(skipped), index - skipped);
    skipped = index;
  }
  return percentiles;
}

double MedianSigma(std::span<const float> values) {
  constexpr double kOfNormal = 0.6745;
  const auto median = static_cast<float>(Median(values));
  std::vector<float> distances;
  for (const float value : values) distances.push_back(std::abs(value - median));
  return Median(distances) / kOfNormal;
}

double Spread(std::span<const float> values, double centre) {
  constexpr double kOfNormal = 0.956;
  std::vector<float> squares;
  squares.reserve(values.size());
  for (const double value : values) squares.push_back((value - centre) * (value - centre));
  const double most = Quantile(squares, 0.95);
  double sum = 0;
  for (const double square : squares) sum += std::min(square, most);
  return std::sqrt(sum / static_cast<double>(values.size())) / kOfNormal;
}

double Level(std::span<const float> values, double centre, double sigma) {
  const auto lowest = static_cast<float>(centre - 2 * sigma);
  const auto highest = static_cast<float>(centre + 2 * sigma);
  double sum = 0;
  for (const float value : values) sum += std::min(std::max(value, lowest), highest);
  return sum / static_cast<double>(values.size());
}

std::vector<float> RunningMedian(std::span<const float> values, size_t reach) {
  std::vector<float> medians;
  std::vector<float> window;  // sorted
  for (size_t i = 0, next = 0; i < values.size(); ++i) {
    for (; next < std::min(i + reach + 1, values.size()); ++next) {
      window.insert(std::ranges::upper_bound(window, values[next]), values[next]);
    }
    if (i > reach) window.erase(std::ranges::lower_bound(window, values[i - reach - 1]));
    medians.push_back(window[(window.size() - 1) / 2]);
  }
  return medians;
}

Noise NoiseOf(std::span<const std::vector<float>> series, size_t samples) {
  constexpr size_t kFarLag = 11;  // a prime, since work recurs every 2, 4, 5 or 10 steps
  constexpr double kMostCorrelation = 0.85;
  const std::vector<float> near = Distances(series, 1);
  if (near.empty()) return {};
  Noise noise{.sigma = Spread(near, 0) / std::numbers::sqrt2};
  const double ratio = Median(near) / Median(Distances(series, kFarLag));
  // Less what so few samples could show by chance.
  const double shown = 1 - ratio * ratio - 4 / std::sqrt(static_cast<double>(samples));
  if (shown > 0) {
    const double correlation = std::min(shown, kMostCorrelation);
    noise.sigma /= std::sqrt(1 - correlation);
    noise.persistence = std::sqrt((1 + correlation) / (1 - correlation));
  }
  return noise;
}

std::vector<size_t> SampleOf(size_t count, size_t most) {
  const size_t size = std::min(count, most);
  std::vector<size_t> indices;
  for (size_t i = 0; i < size; ++i) {
    const size_t first = i * count / size;
    indices.push_back(first + Mix(i) % ((i + 1) * count / size - first));
  }
  return indices;
}

}  // namespace stepwatch
