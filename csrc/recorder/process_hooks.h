// Notices forks and fatal signals without changing what they do.
#pragma once

#include <csignal>

#include "recorder/recorder.h"

namespace stepwatch {

// A forked child stops recording. A crash or an unhandled SIGTERM is recorded and then goes to
// whoever handled it before. On a crash, `dump_signal` is raised first, unless it is 0.
void InstallProcessHooks(Recorder* recorder, int dump_signal);

struct sigaction ActionFor(int signal);
// Whether this is the default action, perhaps behind the hook that records it.
bool IsUnhandled(const struct sigaction& action);
// `action` must have a handler.
void CallHandler(const struct sigaction& action, int signal, siginfo_t* info, void* context);

}  // namespace stepwatch
