#include "analysis/job.h"

#include <algorithm>
#include <array>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "analysis/statistics.h"

namespace stepwatch {
namespace {

constexpr int64_t kStepsOfSilence = 10;
constexpr size_t kRanksThatSetThePace = 256;
constexpr int64_t kTimeToExitNs = 30 * kSecond;
constexpr int64_t kStalePollerNs = 2 * kSecond;

int64_t TypicalStepNs(const Digest& rank) {
  constexpr size_t kSteps = 15;
  const size_t count = std::min(rank.summaries.size(), kSteps);
  if (count == 0) return 0;
  std::array<float, kSteps> seconds{};
  std::ranges::transform(std::span(rank.summaries).last(count), seconds.begin(),
                         &StepSummary::seconds);
  // The lower median, so that a slow second step does not set the pace.
  return Nanoseconds(LowerMedian(std::span(seconds).first(count)));
}

// A monitor stops when its ranks have exited, so their silence grows no longer.
int64_t QuietOfJob(const std::vector<const Digest*>& ranks) {
  const auto is_gone = [](const Digest* rank) { return rank->exit && !rank->teardown; };
  absl::flat_hash_set<std::string_view> watched;
  if (std::ranges::any_of(ranks, is_gone)) {
    for (const Digest* rank : ranks) {
      if (!is_gone(rank)) watched.insert(rank->identity.origin.node);
    }
  }
  int64_t quiet_ns = ranks.empty() ? 0 : std::numeric_limits<int64_t>::max();
  for (const Digest* rank : ranks) {
    if (watched.empty() || watched.contains(rank->identity.origin.node)) {
      quiet_ns = std::min(quiet_ns, QuietNs(*rank));
    }
  }
  return quiet_ns;
}

}  // namespace

std::vector<const Digest*> Job::Observed() const {
  std::vector<const Digest*> digests = by_rank;
  for (const int32_t rank : unheard) digests[rank] = nullptr;
  std::erase(digests, nullptr);
  return digests;
}

int64_t ObservedNs(const Digest& rank) {
  return rank.teardown ? rank.teardown->time_ns : rank.tick.now_ns;
}

int64_t QuietNs(const Digest& rank) {
  return std::max<int64_t>(0, ObservedNs(rank) - std::max(rank.progress_ns, rank.tick.wrote_ns));
}

Silence MeasureSilence(const Job& job) {
  const std::vector<const Digest*> recorded = job.Observed();
  Silence silence{.quiet_ns = QuietOfJob(recorded), .limit_ns = job.limits.warn_after_ns};
  for (const Digest* rank : recorded) {
    silence.started |= rank->steps > rank->steps_ahead;
    silence.limit_ns =
        std::max({silence.limit_ns, rank->longest_pause_ns + rank->longest_pause_ns / 2});
    if (rank->exit && !rank->teardown) continue;
    for (const OpenPhase& phase : rank->phases) {
      silence.excused |= ObservedNs(*rank) - phase.began_ns < phase.timeout_ns;
    }
  }
  // Ranks keep pace with each other, so some stand for all.
  for (const size_t index : SampleOf(recorded.size(), kRanksThatSetThePace)) {
    silence.limit_ns =
        std::max(silence.limit_ns, kStepsOfSilence * TypicalStepNs(*recorded[index]));
  }

  // Python and torch take seconds to shut down on a busy host.
  silence.excused |= silence.quiet_ns < kTimeToExitNs &&
                     std::ranges::all_of(
                         recorded,
                         [](const Digest* rank) {
                           return rank->left_ns != 0 && !rank->raised && rank->phases.empty();
                         });
  silence.timeout_ns = silence.started ? job.limits.hang_timeout_ns : job.limits.startup_timeout_ns;
  if (silence.timeout_ns > 0) {
    silence.limit_ns = std::min(silence.limit_ns, silence.timeout_ns);
    silence.expired = silence.quiet_ns >= silence.timeout_ns && !silence.excused;
  }
  return silence;
}

const Sample* CurrentSample(const Digest& rank) {
  return rank.sample && rank.sample->time_ns >= rank.progress_ns ? &*rank.sample : nullptr;
}

bool IsFrozen(const Digest& rank) {
  const Sample* sample = CurrentSample(rank);
  return sample != nullptr && (sample->process.state == 'T' || sample->process.state == 't');
}

bool HasStalePoller(const Digest& rank) {
  const int64_t alive_ns = std::min(ObservedNs(rank), rank.exit ? rank.exit->time_ns : INT64_MAX);
  return rank.tick.poller_seen_ns != 0 && alive_ns - rank.tick.poller_seen_ns > kStalePollerNs;
}

bool DeviceIsBehind(const Digest& rank) {
  return rank.steps_ahead > 0 || std::ranges::any_of(rank.groups, [](const GroupState& group) {
           return std::ranges::count(group.operations, OpState::kEnqueued, &Operation::state) > 0;
         });
}

const OpenPhase* FindPhase(const Digest& rank, PhaseKind kind) {
  const auto found = std::ranges::find(rank.phases, kind, &OpenPhase::kind);
  return found == rank.phases.end() ? nullptr : &*found;
}

bool IsBlockedIn(const Digest& rank, PhaseKind kind) {
  return std::ranges::any_of(rank.phases,
                             [&](const OpenPhase& phase) { return phase.is_blocking(kind); });
}

}  // namespace stepwatch
