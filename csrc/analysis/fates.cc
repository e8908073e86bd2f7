#include "analysis/fates.h"

#include <algorithm>
#include <csignal>
#include <map>

#include "absl/strings/str_cat.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

using Reason = Teardown::Reason;

constexpr int64_t kShortestWatchdogWaitNs = 2 * kSecond;
// Launchers follow up their SIGTERM with a SIGKILL no sooner than this.
constexpr int64_t kShortestGraceNs = 2 * kSecond;
constexpr int kShellSignalBase = 128;

int64_t EndedNs(const Digest& rank) {
  if (rank.raised) return rank.raised->time_ns;
  return rank.exit ? rank.exit->time_ns : ObservedNs(rank);
}

int DeathSignal(const Digest& rank) {
  if (rank.exit && rank.exit->status_known && !rank.teardown) return rank.exit->signal;
  if (rank.fatal_signal != 0 && (rank.exit || rank.teardown)) return rank.fatal_signal;
  if (rank.stop.signal != 0) return 0;  // it was held back, so it was meant for the whole job
  return rank.teardown && rank.teardown->reason == Reason::kOtherSignal ? rank.teardown->signal : 0;
}

// The signal that asked the rank to stop, if one did.
int StopSignal(const Digest& rank) {
  if (rank.teardown && rank.teardown->signal != 0) return rank.teardown->signal;
  if (rank.raised) return rank.raised->type == "KeyboardInterrupt" ? SIGINT : 0;
  if (!rank.exit) return 0;
  const int signal =
      rank.exit->signal != 0 ? rank.exit->signal : rank.exit->code - kShellSignalBase;
  return signal == SIGTERM || signal == SIGINT || signal == SIGHUP ? signal : 0;
}

bool HasOpenOperation(const Digest& rank) {
  return std::ranges::any_of(rank.groups, [](const GroupState& group) {
    return std::ranges::any_of(group.operations, [](const Operation& operation) {
      return operation.open() && !operation.merely_posted();
    });
  });
}

Fate JudgeAlone(const Digest& rank, const Silence& silence) {
  if (rank.failed_ns != 0) return rank.exit || rank.teardown ? Fate::kStopped : Fate::kRunning;
  if (rank.raised && rank.raised->time_ns <= ObservedNs(rank)) {
    return rank.raised->type == "KeyboardInterrupt" ? Fate::kStopped : Fate::kDied;
  }
  const int signal = DeathSignal(rank);
  const bool has_own_exit = rank.exit && !rank.teardown;
  // With no status to go by, a rank that vanished before its script ended has died.
  const bool exited_badly =
      has_own_exit && (rank.exit->status_known ? rank.exit->code != 0 : rank.left_ns == 0);
  if (signal == 0 && !exited_badly) {
    if (rank.left_ns != 0 || has_own_exit) return Fate::kFinished;
    return rank.teardown ? Fate::kStopped : Fate::kRunning;
  }
  const int64_t quiet_ns = std::min(EndedNs(rank), ObservedNs(rank)) - rank.progress_ns;
  if (HasOpenOperation(rank)) {
    if (signal == SIGABRT && quiet_ns >= kShortestWatchdogWaitNs) return Fate::kTimedOut;
    const bool own_fault = rank.fatal_signal != 0 || (rank.exit && rank.exit->out_of_memory);
    if (quiet_ns >= silence.limit_ns && !own_fault) return Fate::kStopped;
  }
  return signal == 0 && StopSignal(rank) != 0 ? Fate::kStopped : Fate::kDied;
}

bool WasKilledFromOutside(const Digest& rank) {
  if (rank.teardown) return rank.teardown->reason == Reason::kOtherSignal;
  return StopSignal(rank) != 0 ||
         (rank.exit && rank.exit->signal == SIGKILL && !rank.exit->out_of_memory && !rank.raised);
}

// Ranks do not all die at once of faults of their own.
bool AllKilledFromOutside(const Job& job, const std::vector<Fate>& fates) {
  int killed = 0;
  bool asked_to_stop = false;
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    if (fates[rank] == Fate::kNoRecord || fates[rank] == Fate::kFinished) continue;
    if (!WasKilledFromOutside(*job.Find(rank))) return false;
    ++killed;
    asked_to_stop |= StopSignal(*job.Find(rank)) != 0;
  }
  return killed > 1 || (killed == 1 && asked_to_stop);
}

// A launcher that we cannot see reacts to the first death on its host by ending the rest.
void ExcuseFollowers(const Job& job, std::vector<Fate>& fates) {
  std::map<std::string, const Digest*> first_on_host;
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    const Digest* digest = job.Find(rank);
    if (digest == nullptr || (fates[rank] != Fate::kDied && digest->failed_ns == 0)) continue;
    const Digest*& first = first_on_host[digest->identity.host];
    if (first == nullptr || EndedNs(*digest) < EndedNs(*first)) first = digest;
  }
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    if (fates[rank] != Fate::kDied) continue;
    const Digest& digest = *job.Find(rank);
    const Digest& first = *first_on_host[digest.identity.host];
    if (digest.raised || digest.fatal_signal != 0 || !digest.exit || digest.exit->out_of_memory) {
      continue;
    }
    const int64_t later_ns = EndedNs(digest) - EndedNs(first);
    const bool left_its_handler =
        digest.exit->code != 0 && first.failed_ns == 0 &&
        !(first.exit && first.exit->code == digest.exit->code && !first.raised);
    if (later_ns >= kShortestGraceNs || (later_ns > 0 && left_its_handler)) {
      fates[rank] = Fate::kStopped;
    }
  }
}

// A launcher signals its other ranks once one has ended of a failed operation.
std::vector<bool> SignalledAfterFailure(const Job& job) {
  std::map<std::string, int64_t> failed_ns_on_host;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr || rank->failed_ns == 0 || (rank->fatal_signal == 0 && !rank->raised)) {
      continue;
    }
    int64_t& first_ns = failed_ns_on_host.emplace(rank->identity.host, INT64_MAX).first->second;
    first_ns = std::min(first_ns, rank->failed_ns);
  }
  std::vector<bool> followed(job.size());
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr || !rank->teardown) continue;
    const Teardown& teardown = *rank->teardown;
    const auto failure = failed_ns_on_host.find(rank->identity.host);
    const bool was_held = rank->stop.signal != 0;
    const bool may_be_the_launchers = was_held || teardown.reason == Reason::kParentSignal ||
                                      teardown.reason == Reason::kLauncherSawFailure;
    followed[rank->identity.rank] =
        may_be_the_launchers && failure != failed_ns_on_host.end() &&
        failure->second < (was_held ? rank->stop.time_ns : teardown.time_ns);
  }
  return followed;
}

// A rank that hangs in its clean-up never gets as far as raising.
const std::optional<Raised>& ExceptionOf(const Digest& rank) {
  return !rank.raised && (rank.teardown || !rank.exit) && rank.fatal_signal == 0 ? rank.unwinding
                                                                                 : rank.raised;
}

struct Death {
  std::string cause;
  std::string what;
  std::string advice;
};

Death DeathOf(const Digest& rank) {
  const std::string& host = rank.identity.host;
  if (const std::optional<Raised>& raised = ExceptionOf(rank)) {
    const std::string headline = raised->message.substr(0, raised->message.find('\n'));
    return {"exception",
            absl::StrCat("raised ", raised->type, headline.empty() ? "" : ": ", headline),
            "fix this error; the other ranks' errors follow from it."};
  }
  if (rank.exit && rank.exit->out_of_memory) {
    return {
        "oom", "ran out of host memory, and the kernel killed it",
        "give " + host + " more memory, or use fewer loader workers or smaller prefetch queues."};
  }
  const int signal = DeathSignal(rank);
  if (signal != 0 && (signal == SIGKILL || signal == StopSignal(rank))) {
    return {"killed", "got " + SignalName(signal),
            "find who sent it: see the kernel log and the scheduler's log on " + host + "."};
  }
  if (signal != 0) {
    return {
        "crash", "crashed with " + SignalName(signal),
        "look at the native code called from that line, and at the kernel log on " + host + "."};
  }
  if (rank.exit && rank.exit->status_known) {
    return {"exit", absl::StrCat("exited with status ", rank.exit->code),
            "read the end of that rank's own output."};
  }
  return {"vanished", "ended abruptly, and its exit status could not be read",
          "see the launcher's log and the kernel log on " + host + "."};
}

constexpr char kAskTheScheduler[] =
    "the scheduler's log tells whether it was a preemption, a time limit or a cancellation.";

std::optional<Finding> DescribeAgreedStop(const Job& job) {
  Ranks told;
  bool has_begun = false;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr || !rank->stop.step) continue;
    told.push_back(rank->identity.rank);
    has_begun |= !IsSurvivor(*rank);
  }
  if (!has_begun) return std::nullopt;
  const Stop& stop = job.Find(told.front())->stop;
  Finding finding{.kind = "preempted", .critical = true, .step = stop.step};
  finding.evidence.push_back(absl::StrCat(RankList(told), told.size() == 1 ? " was" : " were",
                                          " told to stop after step ", *stop.step));
  if (stop.cause == Stop::Cause::kEviction) {
    finding.cause = "eviction";
    finding.summary = "the job was stopped to evict a slow node";
    finding.advice = "launch it again without the hosts in exclude.txt, in the record's folder.";
  } else if (stop.cause == Stop::Cause::kRequest) {
    finding.cause = "request";
    finding.summary = "the job was stopped by `stepwatch stop`";
    finding.advice = "launch it again to go on.";
  } else {
    finding.cause = "signal";
    finding.summary = "the job was stopped from outside by " + SignalName(stop.signal);
    finding.advice = kAskTheScheduler;
  }
  return finding;
}

}  // namespace

std::vector<Fate> JudgeFates(const Job& job, const Silence& silence) {
  std::vector<Fate> fates;
  for (const Digest* rank : job.by_rank) {
    fates.push_back(rank == nullptr ? Fate::kNoRecord : JudgeAlone(*rank, silence));
  }
  if (AllKilledFromOutside(job, fates)) std::ranges::replace(fates, Fate::kDied, Fate::kStopped);
  ExcuseFollowers(job, fates);
  return fates;
}

std::vector<Finding> DescribeDeaths(const Job& job, const std::vector<Fate>& fates) {
  std::vector<Finding> findings;
  std::map<std::string, size_t> index_by_likeness;
  for (int32_t number = 0; number < job.size(); ++number) {
    if (fates[number] != Fate::kDied) continue;
    const Digest& rank = *job.Find(number);
    const std::optional<Raised>& raised = ExceptionOf(rank);
    Death death = DeathOf(rank);
    Finding finding{.kind = "rank_died", .critical = true, .step = rank.step_number};
    if (raised) {
      Locate(finding, rank, raised->stack);
    } else if (rank.crash && !rank.crash->stack.empty()) {
      Locate(finding, rank, rank.crash->stack);
    } else {
      LocateByLastCall(finding, rank);
    }
    const std::string likeness = raised ? raised->type + finding.at : death.what;
    const auto [entry, is_new] = index_by_likeness.emplace(likeness, findings.size());
    if (is_new) {
      finding.cause = std::move(death.cause);
      finding.summary = std::move(death.what);
      finding.advice = std::move(death.advice);
      finding.evidence.push_back(absl::StrCat("rank ", number, " (pid ", rank.identity.pid,
                                              ") ended before any operation of its own failed"));
      if (raised && raised->message.find('\n') != std::string::npos) {
        finding.evidence.push_back(raised->message);
      }
      findings.push_back(std::move(finding));
    }
    findings[entry->second].ranks.push_back(number);
  }
  for (Finding& finding : findings) {
    finding.summary = absl::StrCat(RanksWithHosts(job, finding.ranks), " ", finding.summary);
  }
  return findings;
}

std::optional<Finding> DescribePreemption(const Job& job, const std::vector<Fate>& fates,
                                          bool explained) {
  if (std::optional<Finding> agreed = DescribeAgreedStop(job)) return agreed;
  const bool all_killed = AllKilledFromOutside(job, fates);
  const std::vector<bool> followed = SignalledAfterFailure(job);
  Finding finding{.kind = "preempted", .critical = true, .cause = "signal"};
  Ranks signalled;
  int signal = 0;
  bool reached_launcher = false;
  for (int32_t number = 0; number < job.size(); ++number) {
    const Digest* rank = job.Find(number);
    if (rank == nullptr) continue;
    const bool via_launcher =
        rank->teardown && rank->teardown->reason == Reason::kLauncherSignalled;
    const bool left_on_signal = fates[number] == Fate::kFinished && rank->stop.signal != 0;
    const bool was_stopped =
        (fates[number] == Fate::kStopped || left_on_signal) && !followed[number];
    if (!via_launcher && !(was_stopped && (all_killed || (!explained && StopSignal(*rank) != 0)))) {
      continue;
    }
    reached_launcher |= via_launcher;
    signalled.push_back(number);
    signal = StopSignal(*rank) != 0 ? StopSignal(*rank) : SIGKILL;
    finding.step = std::max(finding.step.value_or(rank->step_number), rank->step_number);
  }
  if (signalled.empty()) return std::nullopt;
  finding.summary = "the job was stopped from outside by " + SignalName(signal);
  finding.evidence.push_back(absl::StrCat(reached_launcher ? "the launcher of " : "",
                                          RankList(signalled), " got the signal"));
  finding.advice = signal == SIGINT ? "that is the signal of Ctrl-C." : kAskTheScheduler;
  return finding;
}

}  // namespace stepwatch
