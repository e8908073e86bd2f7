#include "recorder/held_signals.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <ctime>

#include "record/file.h"
#include "recorder/process_hooks.h"

namespace stepwatch {
namespace {

struct Hold {
  int signal = 0;
  // The actions that we got in front of, latest first. The latest may pass the signal back to us.
  std::array<struct sigaction, 2> displaced{};
  std::atomic<size_t> depth = 0;
  timer_t timer{};
  std::atomic<bool> is_timed = false;
  siginfo_t first{};
};

std::array<Hold, 3> holds{{{.signal = SIGTERM}, {.signal = SIGUSR1}, {.signal = SIGUSR2}}};
std::atomic<int> held_signal = 0;
itimerspec grace{};
std::array<pid_t, 2> enders{};

// Forked children inherit all of this, and must not act on it.
pid_t holding_pid = 0;
pid_t shielded_pid = 0;

pid_t rank_of_worker = 0;
sockaddr_un beacon_address{};
socklen_t beacon_size = 0;

bool HasHandler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void LetThrough(const struct sigaction& action, siginfo_t* info, void* context) {
  const int signal = info->si_signo;
  if (IsUnhandled(action)) sigaction(signal, &action, nullptr);
  if (HasHandler(action)) {
    CallHandler(action, signal, info, context);
  } else if (action.sa_handler == SIG_DFL) {
    raise(signal);
  }
}

void OnSignalInRank(Hold& hold, const struct sigaction& next, siginfo_t* info, void* context) {
  if (info->si_code == SI_TIMER && info->si_value.sival_ptr == &hold) {
    if (IsUnhandled(next)) LetThrough(next, &hold.first, context);
    return;
  }
  if (info->si_pid != 0 && std::ranges::count(enders, info->si_pid) > 0) {
    LetThrough(next, info, context);
    return;
  }
  int none = 0;
  held_signal.compare_exchange_strong(none, hold.signal);
  if (!hold.is_timed.exchange(true)) {
    hold.first = *info;
    timer_settime(hold.timer, 0, &grace, nullptr);
  }
  if (!IsUnhandled(next)) LetThrough(next, info, context);
}

bool RankHoldsSignals() {
  const int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool is_bound =
      connect(probe, reinterpret_cast<const sockaddr*>(&beacon_address), beacon_size) == 0;
  close(probe);
  return is_bound && getppid() == rank_of_worker;
}

void OnSignalInWorker(const struct sigaction& next, siginfo_t* info, void* context) {
  if (info->si_pid == rank_of_worker || !RankHoldsSignals()) {
    LetThrough(next, info, context);
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // so that it is spared for no longer than its rank
  // torch's handler of SIGTERM is as fatal as the default.
  if (info->si_signo != SIGTERM && HasHandler(next)) LetThrough(next, info, context);
}

void OnStopSignal(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  Hold& hold = *std::ranges::find(holds, signal, &Hold::signal);
  if (const size_t depth = hold.depth++; depth < hold.displaced.size()) {
    // A handler that passes signals on may pass no details.
    siginfo_t bare{};
    bare.si_signo = signal;
    if (info == nullptr) info = &bare;
    const struct sigaction& next = hold.displaced[depth];
    if (getpid() == holding_pid) {
      OnSignalInRank(hold, next, info, context);
    } else if (getpid() == shielded_pid) {
      OnSignalInWorker(next, info, context);
    } else {
      LetThrough(next, info, context);
    }
  }
  --hold.depth;
  errno = saved_errno;
}

void GetInFront() {
  for (Hold& hold : holds) {
    struct sigaction action = ActionFor(hold.signal);
    // An ignored signal stays so, also for the programs that this process starts.
    if (action.sa_sigaction == OnStopSignal || action.sa_handler == SIG_IGN || hold.depth > 0) {
      continue;
    }
    if (action.sa_handler != hold.displaced[0].sa_handler) hold.displaced[1] = hold.displaced[0];
    hold.displaced[0] = action;
    // Python's handlers run only once a system call has been interrupted.
    if (IsUnhandled(action)) action.sa_flags = SA_RESTART;
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK;
    action.sa_sigaction = OnStopSignal;
    sigaction(hold.signal, &action, nullptr);
  }
}

}  // namespace

void HoldSignals(int64_t grace_ns, pid_t launcher, pid_t monitor) {
  grace.it_value = {.tv_sec = grace_ns / kSecond, .tv_nsec = grace_ns % kSecond};
  enders = {launcher, monitor};
  if (holding_pid == getpid()) return;
  for (Hold& hold : holds) {
    sigevent expiry{};
    expiry.sigev_notify = SIGEV_SIGNAL;
    expiry.sigev_signo = hold.signal;
    expiry.sigev_value.sival_ptr = &hold;
    CheckErrno(timer_create(CLOCK_MONOTONIC, &expiry, &hold.timer), "timer_create");
  }
  ForgetHeldSignal();
  holding_pid = getpid();
  GetInFront();
}

int HeldSignal() {
  if (holding_pid == 0) return 0;
  GetInFront();
  return held_signal;
}

void ForgetHeldSignal() {
  held_signal = 0;
  for (Hold& hold : holds) hold.is_timed = false;
}

void ShieldWorker(pid_t rank, const std::string& beacon) {
  rank_of_worker = rank;
  beacon_address.sun_family = AF_UNIX;
  beacon_size = offsetof(sockaddr_un, sun_path) +
                beacon.copy(beacon_address.sun_path, sizeof beacon_address.sun_path);
  shielded_pid = getpid();
  GetInFront();
}

}  // namespace stepwatch
