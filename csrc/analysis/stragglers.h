// Runs the straggler detector on each role, and words its findings.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"
#include "analysis/slow_ranks.h"

namespace stepwatch {

// Adds findings, role scores and notes. The live monitor asks only about the present.
void AddStragglers(const Job& job, bool only_ongoing, Verdict& verdict);

// For own times measured elsewhere; `roles` has one name for each rank.
// Throws std::invalid_argument if no role has enough valid data.
std::vector<Finding> FindStragglers(const OwnTimes& times, const std::vector<std::string>& roles,
                                    double threshold);

}  // namespace stepwatch
