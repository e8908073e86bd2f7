#include "recorder/process_hooks.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

namespace stepwatch {
namespace {

Recorder* hooked_recorder = nullptr;
int stack_dump_signal = 0;
std::atomic_flag dumped;
struct sigaction previous_actions[NSIG];

void Record(int signal, const siginfo_t* info) {
  const bool from_parent = signal == SIGTERM && info != nullptr && info->si_pid == getppid();
  hooked_recorder->Append({.value = signal, .tag = from_parent, .kind = EventKind::kSignal});
  if (signal != SIGTERM && hooked_recorder->active() && stack_dump_signal != 0 &&
      ActionFor(stack_dump_signal).sa_handler != SIG_DFL && !dumped.test_and_set()) {
    raise(stack_dump_signal);
  }
}

void OnSignal(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const struct sigaction& previous = previous_actions[signal];
  if (previous.sa_handler != SIG_DFL) {
    Record(signal, info);
    CallHandler(previous, signal, info, context);
  } else if (ActionFor(signal).sa_sigaction == OnSignal) {
    // Otherwise a later handler passed the signal on, which it would not do to the default.
    Record(signal, info);
    sigaction(signal, &previous, nullptr);
    raise(signal);
  }
  errno = saved_errno;
}

}  // namespace

struct sigaction ActionFor(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action;
}

bool IsUnhandled(const struct sigaction& action) {
  return action.sa_handler == SIG_DFL || action.sa_sigaction == OnSignal;
}

void CallHandler(const struct sigaction& action, int signal, siginfo_t* info, void* context) {
  (action.sa_flags & SA_SIGINFO) != 0 ? action.sa_sigaction(signal, info, context)
                                      : action.sa_handler(signal);
}

void InstallProcessHooks(Recorder* recorder, int dump_signal) {
  hooked_recorder = recorder;
  stack_dump_signal = dump_signal;
  pthread_atfork(nullptr, nullptr, [] { hooked_recorder->Deactivate(); });
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL, SIGTERM}) {
    struct sigaction action = previous_actions[signal] = ActionFor(signal);
    // A script that handles SIGTERM may well train on.
    if (action.sa_handler == SIG_IGN || (signal == SIGTERM && action.sa_handler != SIG_DFL)) {
      continue;
    }
    action.sa_sigaction = OnSignal;
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK;
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace stepwatch
