#include "analysis/ending.h"

#include <algorithm>

namespace stepwatch {
namespace {

// A launcher that has given up will soon take its node's monitor with it, and that may be the
// judge.
constexpr int64_t kLimitOnceGivenUpNs = 3 * kSecond;
// A rank that has not exited by then may never, as when it is stuck in the kernel.
constexpr int64_t kLongestStopNs = 60 * kSecond;

}  // namespace

std::optional<Teardown::Reason> ReasonToEnd(const Job& job, const Silence& silence,
                                            const Hangs& hangs) {
  using enum Teardown::Reason;
  std::optional<int64_t> quiet_ns;  // of the survivors; the others' stopped with their teardown
  bool has_lost_ranks = job.launchers != Launchers::kWatching;
  bool is_being_stopped = false;
  for (const Digest* rank : job.Observed()) {
    if (IsSurvivor(*rank)) quiet_ns = std::min(quiet_ns.value_or(INT64_MAX), QuietNs(*rank));
    has_lost_ranks |= rank->teardown.has_value();
    is_being_stopped |= rank->teardown && !rank->exit &&
                        rank->tick.now_ns - rank->teardown->time_ns < kLongestStopNs;
  }
  if (!quiet_ns) return std::nullopt;
  // It cannot start again until all its peers do.
  if (job.launchers == Launchers::kRestarting) return kLauncherSawFailure;
  if (job.has_other_nodes || is_being_stopped) return std::nullopt;

  bool is_hopeless = hangs.deadlocked;
  bool has_expired = silence.expired;
  if (has_lost_ranks) {
    const bool given_up = job.launchers == Launchers::kGivenUp;
    is_hopeless = (hangs.stranded || (given_up && hangs.timed_out)) &&
                  (*quiet_ns >= silence.limit_ns || (given_up && *quiet_ns >= kLimitOnceGivenUpNs));
    has_expired = silence.timeout_ns > 0 && *quiet_ns >= silence.timeout_ns && !silence.excused;
  }
  if (is_hopeless) return kDeadlock;
  if (has_expired) return silence.started ? kHangTimeout : kStartupTimeout;
  return std::nullopt;
}

}  // namespace stepwatch
