// Notices forks and fatal signals without changing what they do.
#pragma once

#include "recorder/recorder.h"

namespace stepwatch {

// A forked child stops recording. A crash or an unhandled SIGTERM is recorded and then goes to
// whoever handled it before. On a crash, `dump_signal` is raised first, unless it is 0.
void InstallProcessHooks(Recorder* recorder, int dump_signal);

}  // namespace stepwatch
