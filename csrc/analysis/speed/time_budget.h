// Where the wall time of a run went.
#pragma once

#include <optional>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// `verdict` says how the run ended. Nothing if no rank was recorded.
std::optional<TimeBudget> SplitWallTime(const Job& job, const Verdict& verdict);

struct LostWork {
  std::optional<int64_t> steps;  // unknown if the last save was not a Checkpointer's
  double seconds = 0;
};

// What must be done again if the job resumes from its last checkpoint, however it ended.
LostWork WorkSinceCheckpoint(const Job& job, const Verdict& verdict);

}  // namespace stepwatch
