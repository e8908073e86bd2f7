// Losses that are not finite, and spikes. docs/numerics.md gives the rules.
#pragma once

#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// The first stage: one rank's losses, into episodes.
void ObserveLoss(Losses& losses, const Event& event);
// The second: the episodes of all ranks, into findings.
std::vector<Finding> FindNumerics(const Job& job, bool only_ongoing);

// A spike that does not leap must last this long.
inline constexpr int kStepsOfASpike = 3;

}  // namespace stepwatch
