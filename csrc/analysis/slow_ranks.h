// The straggler detector: finds ranks whose own time stays above that of their peers.
//
// A rank is scored against the median of the others in each step. A plain z-score among ranks
// cannot pass 1.5 in a group of four, so the noise is taken from the spread over steps instead.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace stepwatch {

inline constexpr size_t kFewestStepsCompared = 12;

// Steps x ranks of one role. Only finite, positive values count.
struct OwnTimes {
  size_t steps = 0;
  size_t ranks = 0;
  std::vector<double> seconds;

  double& At(size_t step, size_t rank) { return seconds[step * ranks + rank]; }
  double At(size_t step, size_t rank) const { return seconds[step * ranks + rank]; }
};

// A rank's latest slow stretch.
struct SlowRank {
  size_t rank = 0;
  size_t first_step = 0;
  size_t end_step = 0;  // one past the last
  bool ongoing = false;
  double slowdown = 0;  // 0.1 is 10% slower than its peers
  double z_score = 0;
  double cv = 0;
  double own_seconds = 0;
};

struct Comparison {
  std::vector<SlowRank> slow;
  std::vector<double> own_seconds;  // medians; NaN for a rank with no valid step
  std::vector<std::optional<double>> z_scores;
  std::optional<double> cv;  // nothing if there is too little to compare
};

Comparison CompareRanks(const OwnTimes& times, double threshold);

// Reorders `values`. NaN if there are none.
double Median(std::vector<double>& values);

}  // namespace stepwatch
