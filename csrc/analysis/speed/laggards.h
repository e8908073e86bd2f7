// Scores each rank against its peers and against its own past.
#pragma once

#include <vector>

#include "analysis/finding.h"
#include "analysis/speed/slow_ranks.h"
#include "analysis/speed/step_table.h"

namespace stepwatch {

// A slow rank, or all the ranks of a slow node.
struct Laggard {
  Columns columns;  // the slowest first
  std::vector<double> slowdowns;
  SlowStretch stretch;    // of the slowest
  bool has_peers = true;  // else it is slow against its own past

  bool is_node() const { return columns.size() > 1; }
};

// The slowest first. Also adds each role's scores, and makes a role of a place that has more work
// in every group.
std::vector<Laggard> FindLaggards(StepTable& table, bool only_ongoing,
                                  std::vector<RoleScores>& scores);

// Of the members' median own times; NaN if none is known.
double CoefficientOfVariation(std::vector<double> own_seconds);

}  // namespace stepwatch
