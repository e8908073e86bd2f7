// The part of the first stage that keeps a bounded history of a rank's steps.
#pragma once

#include "analysis/step_timer.h"
#include "record/digest.h"

namespace stepwatch {

void LogStep(Digest& digest, const TimedStep& step);
// Spreads what has been added since the last such note over the steps since.
void LogCpuDelays(Digest& digest, const CpuDelays& delays);

}  // namespace stepwatch
