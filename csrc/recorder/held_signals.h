// Holds back SIGTERM, SIGUSR1 and SIGUSR2 while a job saves. It works below Python's own table of
// handlers, which a script may therefore read and change as ever, and it needs no GIL.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace stepwatch {

// From now on such a signal runs the script's handler at once, if there is one, and otherwise takes
// effect after `grace_ns`. One from the launcher or the monitor, which send them only to end the
// job, is never held. Either pid may be 0.
void HoldSignals(int64_t grace_ns, pid_t launcher, pid_t monitor);

// The first signal that came, or 0. It also gets in front of handlers that were installed since
// the last call, so callers hold the GIL.
int HeldSignal();
void ForgetHeldSignal();

// For a loader worker, which may start before its rank holds signals. It ignores those that do not
// come from the rank, if by then a datagram socket is bound to the abstract address `beacon`.
void ShieldWorker(pid_t rank, const std::string& beacon);

}  // namespace stepwatch
