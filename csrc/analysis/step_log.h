// The part of the first stage that keeps a bounded history of a rank's steps.
#pragma once

#include "analysis/step_timer.h"
#include "record/digest.h"

namespace stepwatch {

inline constexpr size_t kRecentSteps = 1024;

// These two append, and thin out the older items.
void KeepStep(Digest& digest, const StepSummary& summary, size_t recent);
void KeepTiming(TimingLog& log, const Timing& timing, int32_t world_size);

void LogStep(Digest& digest, const TimedStep& step);
// Spreads what has been added since the last such note over the steps since.
void LogCpuDelays(Digest& digest, const CpuDelays& delays);

}  // namespace stepwatch
