// Where the wall time of a run went.
#pragma once

#include <optional>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// `verdict` says how the run ended. Nothing if no rank was recorded.
std::optional<TimeBudget> SplitWallTime(const Job& job, const Verdict& verdict);

}  // namespace stepwatch
