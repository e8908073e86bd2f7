// Finds where a series of step times changes its level.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "analysis/speed/step_table.h"

namespace stepwatch {

struct Rise {
  Rows before;
  Rows after;   // from its onset
  Rows latest;  // the part of `after` that `factor` speaks of
  double factor = 1;
  bool is_gradual = false;
};

class Levels {
 public:
  // `ordinals` says when each value was measured.
  Levels(std::span<const float> seconds, std::vector<double> ordinals);

  // By at least `least`, as a share. One that holds at the end comes before one that has passed.
  std::optional<Rise> FindRise(double least, bool only_ongoing) const;
  // Where the level last moved by at least that much, up or down, for long enough to be judged.
  size_t LatestChange(double least) const;
  // The standard error of the level over so many steps, as a share.
  double Error(size_t steps) const;

 private:
  double Mean(Rows rows) const;
  // Of the difference between two neighbouring ranges.
  double ZScore(Rows before, Rows after) const;
  void Split(Rows rows);
  std::optional<Rise> BestRiseUntil(size_t end_bound, double least, double& best_z) const;
  void FitRamp(Rise& rise) const;
  bool HoldsByRanks(const Rise& rise) const;

  const std::vector<double> ordinals_;
  std::vector<float> raw_logs_;
  std::vector<float> logs_;  // with the spikes pulled in
  std::vector<double> sums_;
  double sigma_ = 0;
  std::vector<size_t> bounds_;  // of the level stretches, from 0 to the end
};

}  // namespace stepwatch
