// Why a job is slow, and what that costs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// Gives findings, role scores, notes and figures. The live monitor asks only about the present,
// and gets no figures.
Verdict JudgeSpeed(const Job& job, bool only_ongoing);

// For own times measured elsewhere: steps x ranks, with one name in `roles` for each rank.
// Throws std::invalid_argument if there is too little valid data.
std::vector<Finding> JudgeOwnTimes(std::span<const double> own_seconds,
                                   const std::vector<std::string>& roles, double threshold);

}  // namespace stepwatch
