#include "analysis/slow_ranks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace stepwatch {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
// Short windows find a clear straggler soon; long ones find one through noise.
constexpr size_t kWindows[] = {24, 48, 96, 192};
constexpr double kRequiredZ = 4.5;
constexpr double kMadToSigma = 1.4826;
constexpr double kMedianToMeanError = 1.2533;
constexpr double kLeastSigma = 1e-3;

bool IsValid(double seconds) { return std::isfinite(seconds) && seconds > 0; }

// For one rank, over the steps where it has a valid time and so has a peer.
struct Series {
  std::vector<double> excess;  // relative to its peers' median
  std::vector<size_t> steps;
};

std::vector<Series> AgainstPeers(const OwnTimes& times) {
  std::vector<Series> series(times.ranks);
  std::vector<double> row;
  for (size_t step = 0; step < times.steps; ++step) {
    row.clear();
    for (size_t rank = 0; rank < times.ranks; ++rank) {
      if (IsValid(times.At(step, rank))) row.push_back(times.At(step, rank));
    }
    if (row.size() < 2) continue;
    // Without one rank, the (upper) median is one of two neighbouring values.
    const auto middle = row.begin() + static_cast<ptrdiff_t>((row.size() - 1) / 2);
    std::ranges::nth_element(row, middle);
    const double lower = *middle;
    const double upper = *std::min_element(middle + 1, row.end());
    for (size_t rank = 0; rank < times.ranks; ++rank) {
      const double own = times.At(step, rank);
      if (!IsValid(own)) continue;
      series[rank].excess.push_back(own / (own > lower ? lower : upper) - 1);
      series[rank].steps.push_back(step);
    }
  }
  return series;
}

struct Estimate {
  double median = 0;
  double sigma = 0;
  size_t count = 0;

  double Error(double least_sigma) const {
    return kMedianToMeanError * std::max(sigma, least_sigma) /
           std::sqrt(static_cast<double>(count));
  }
};

Estimate EstimateOf(std::span<const double> excess) {
  std::vector<double> values(excess.begin(), excess.end());
  const double median = Median(values);
  for (double& value : values) value = std::abs(value - median);
  return {median, kMadToSigma * Median(values), values.size()};
}

// The stretch in which the rank is nearer to `level` than to its peers.
std::span<const double> Narrow(std::span<const double> excess, double level) {
  std::span<const double> best = excess;
  double best_sum = 0;
  double sum = 0;
  for (size_t begin = 0, end = 1; end <= excess.size(); ++end) {
    sum += std::clamp(excess[end - 1], -level, 2 * level) - level / 2;
    if (sum > best_sum) {
      best_sum = sum;
      best = excess.subspan(begin, end - begin);
    } else if (sum <= 0) {
      sum = 0;
      begin = end;
    }
  }
  return best;
}

std::optional<SlowRank> LatestSlowStretch(const Series& series, double threshold, double noise) {
  const std::span<const double> excess = series.excess;
  const size_t count = excess.size();
  std::vector<size_t> over(count + 1);
  for (size_t i = 0; i < count; ++i) over[i + 1] = over[i] + (excess[i] >= threshold);

  struct Window {
    size_t begin, end;
    double median;
  };
  std::vector<Window> slow;
  for (const size_t wanted : kWindows) {
    const size_t size = std::min(wanted, count);
    for (size_t end = count; end >= size; end -= std::min(end, size / 3)) {
      if (2 * (over[end] - over[end - size]) < size) continue;
      const Estimate estimate = EstimateOf(excess.subspan(end - size, size));
      // The margin keeps a real but small difference from passing on a lucky window.
      if (estimate.median >= threshold &&
          estimate.median - threshold / 2 >= kRequiredZ * estimate.Error(noise)) {
        slow.push_back({end - size, end, estimate.median});
      }
    }
    if (size == count) break;
  }
  if (slow.empty()) return std::nullopt;

  std::ranges::stable_sort(slow, std::greater(), &Window::end);
  Window merged = slow.front();
  for (const Window& window : slow) {
    if (window.end >= merged.begin) merged.begin = std::min(merged.begin, window.begin);
  }
  merged.begin -= std::min(merged.begin, kWindows[0]);
  const auto stretch = Narrow(excess.subspan(merged.begin), merged.median);
  const auto begin = static_cast<size_t>(stretch.data() - excess.data());
  const size_t end = begin + stretch.size();
  const Estimate estimate = EstimateOf(stretch);
  return SlowRank{.first_step = series.steps[begin],
                  .end_step = series.steps[end - 1] + 1,
                  .ongoing = count - end < kWindows[0] / 2,
                  .slowdown = estimate.median,
                  .z_score = estimate.median / estimate.Error(noise)};
}

std::vector<double> MedianOfEachRank(const OwnTimes& times, size_t first_step, size_t end_step) {
  std::vector<double> medians;
  std::vector<double> column;
  for (size_t rank = 0; rank < times.ranks; ++rank) {
    column.clear();
    for (size_t step = first_step; step < end_step; ++step) {
      if (IsValid(times.At(step, rank))) column.push_back(times.At(step, rank));
    }
    medians.push_back(Median(column));
  }
  return medians;
}

double CoefficientOfVariation(std::vector<double> values) {
  std::erase_if(values, [](double value) { return std::isnan(value); });
  const auto count = static_cast<double>(values.size());
  double mean = 0;
  double variance = 0;
  for (const double value : values) mean += value / count;
  for (const double value : values) variance += (value / mean - 1) * (value / mean - 1) / count;
  return std::sqrt(variance);
}

}  // namespace

double Median(std::vector<double>& values) {
  if (values.empty()) return kNaN;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  if (values.size() % 2 == 1) return *middle;
  return (*middle + *std::max_element(values.begin(), middle)) / 2;
}

Comparison CompareRanks(const OwnTimes& times, double threshold) {
  Comparison comparison{.own_seconds = MedianOfEachRank(times, 0, times.steps),
                        .z_scores = std::vector<std::optional<double>>(times.ranks)};
  const std::vector<Series> series = AgainstPeers(times);
  std::vector<Estimate> estimates(times.ranks);
  std::vector<double> sigmas;
  for (size_t rank = 0; rank < times.ranks; ++rank) {
    if (series[rank].excess.size() < kFewestStepsCompared) continue;
    estimates[rank] = EstimateOf(series[rank].excess);
    sigmas.push_back(estimates[rank].sigma);
  }
  if (sigmas.empty()) return comparison;
  // One short window can look calm by chance, so the job's usual noise is the floor.
  const double noise = std::max(Median(sigmas), kLeastSigma);
  comparison.cv = CoefficientOfVariation(comparison.own_seconds);

  for (size_t rank = 0; rank < times.ranks; ++rank) {
    if (estimates[rank].count == 0) continue;
    comparison.z_scores[rank] = estimates[rank].median / estimates[rank].Error(noise);
    if (std::optional<SlowRank> slow = LatestSlowStretch(series[rank], threshold, noise)) {
      slow->rank = rank;
      comparison.slow.push_back(*slow);
    }
  }
  std::ranges::stable_sort(comparison.slow, std::greater(), &SlowRank::slowdown);
  if (comparison.slow.empty()) return comparison;
  const SlowRank worst = comparison.slow.front();
  const double cv =
      CoefficientOfVariation(MedianOfEachRank(times, worst.first_step, worst.end_step));
  for (SlowRank& slow : comparison.slow) {
    std::vector<double> own;
    for (size_t step = slow.first_step; step < slow.end_step; ++step) {
      if (IsValid(times.At(step, slow.rank))) own.push_back(times.At(step, slow.rank));
    }
    slow.own_seconds = Median(own);
    slow.cv = cv;
  }
  return comparison;
}

}  // namespace stepwatch
