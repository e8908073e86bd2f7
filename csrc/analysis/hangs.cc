#include "analysis/hangs.h"

#include <algorithm>
#include <csignal>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "analysis/mismatches.h"
#include "analysis/stalls.h"
#include "analysis/wait_graph.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

struct Roots {
  std::vector<const Meeting*> disagreements;
  std::vector<const Meeting*> uneven_ends;
  std::vector<const Meeting*> stuck;  // every member is in them
  std::vector<const Meeting*> blind;  // they wait on ranks that cannot be seen
  std::set<int32_t> stalled;
  std::set<int32_t> not_joined;
  const Meeting* failed = nullptr;
  int64_t waited_ns = 0;
};

// While the job still moves, only the waits that lead on from a failure mean anything.
Roots FindRoots(const Job& job, const WaitGraph& graph, const std::vector<Fate>& fates,
                bool silent) {
  const std::vector<Meeting>& meetings = graph.meetings();
  std::vector<size_t> queue;
  std::vector<bool> queued(meetings.size());
  const auto enqueue = [&](size_t index) {
    if (!queued[index]) queue.push_back(index);
    queued[index] = true;
  };
  for (size_t index = 0; index < meetings.size(); ++index) {
    if (silent || meetings[index].failed) enqueue(index);
  }

  Roots roots;
  for (size_t next = 0; next < queue.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows
    const Meeting& meeting = meetings[queue[next]];
    const auto is_dead = [&](const Arrival& arrival) { return fates[arrival.rank] == Fate::kDied; };
    if (meeting.disagree) {
      roots.disagreements.push_back(&meeting);
      continue;
    }
    if (std::ranges::all_of(meeting.waiting, is_dead)) continue;
    if (meeting.failed && roots.failed == nullptr) roots.failed = &meeting;
    if (meeting.operation().state == OpState::kFailed) {
      const Operation& operation = meeting.operation();
      roots.waited_ns = std::max(roots.waited_ns, operation.finished_ns - operation.enqueued_ns);
    }
    if (!meeting.gone.empty()) {
      roots.uneven_ends.push_back(&meeting);
    } else if (meeting.is_rendezvous() && !job.has_other_nodes && !meeting.unknown.empty()) {
      roots.not_joined.insert(meeting.unknown.begin(), meeting.unknown.end());
    } else if (meeting.holding_up.empty()) {
      (meeting.unknown.empty() ? roots.stuck : roots.blind).push_back(&meeting);
    }
    for (const int32_t rank : meeting.holding_up) {
      for (const Wait& wait : graph.WaitsOf(rank)) enqueue(wait.meeting);
      if (!graph.WaitsOf(rank).empty() || fates[rank] == Fate::kDied) continue;
      // NCCL's init_process_group returns at once, and its first collective does the waiting.
      const bool has_joined = !meeting.is_rendezvous() && !job.Find(rank)->groups.empty();
      (has_joined ? roots.stalled : roots.not_joined).insert(rank);
    }
  }
  return roots;
}

// Its device may be waiting for others inside a graph, where operations are not seen.
bool MayWaitUnseen(const Digest& rank) {
  const bool has_unseen_work = std::ranges::any_of(rank.groups, [](const GroupState& group) {
    return group.has_unseen_work || group.group.members.runs.empty();
  });
  const bool has_blind_wait = std::ranges::any_of(rank.groups, [](const GroupState& group) {
    return group.group.members.runs.empty() &&
           std::ranges::any_of(group.operations, &Operation::open);
  });
  if (IsFrozen(rank)) return false;
  return has_blind_wait || (DeviceIsBehind(rank) && (has_unseen_work || HasStalePoller(rank)));
}

std::string WaitingLine(const Job& job, const Meeting& meeting) {
  return absl::StrCat(
      RankList(RanksOf(meeting.waiting)), " in ", Describe(meeting.group(), meeting.operation()),
      SiteSuffix(*job.Find(meeting.waiting.front().rank), meeting.operation().site));
}

Finding DescribeStuck(const Job& job, const Meeting& meeting, int64_t quiet_ns) {
  const Digest& first = *job.Find(meeting.waiting.front().rank);
  const bool broke = meeting.failed && !meeting.timed_out;
  const std::string operation = Describe(meeting.group(), meeting.operation());
  Finding finding{.kind = "collective_stuck",
                  .step = meeting.operation().step,
                  .cause = broke ? "failed" : "stuck"};
  finding.summary = broke ? operation + " failed, though no member is known to have died"
                          : absl::StrCat("every member entered ", operation,
                                         ", and it has not finished after ", Duration(quiet_ns));
  Locate(finding, first, SiteStack(first, meeting.operation().site));
  finding.waiting = WaitingLine(job, meeting);
  finding.evidence.push_back(absl::StrCat(RanksWithHosts(job, RanksOf(meeting.present)),
                                          " agree on ", Signature(meeting.operation())));
  if (first.raised) finding.evidence.push_back(first.raised->type + ": " + first.raised->message);
  finding.suspects = meeting.unknown;
  if (!meeting.unknown.empty()) {
    finding.evidence.push_back("not seen: " + RankList(meeting.unknown));
  }
  finding.advice = "check the network between those hosts, and rerun with NCCL_DEBUG=INFO.";
  return finding;
}

// A device operation can still finish after its timeout, and torch ends the job all the same.
std::optional<Finding> DescribeLatecomers(const Job& job, const Meeting& meeting) {
  const Operation& operation = meeting.operation();
  const Digest& waiter = *job.Find(meeting.waiting.front().rank);
  if (!meeting.timed_out || operation.state != OpState::kFailed || waiter.recovering_ns == 0) {
    return std::nullopt;
  }
  const int64_t waited_ns = operation.finished_ns - operation.enqueued_ns;
  Finding finding{.kind = "rank_stalled", .step = operation.step, .cause = "late"};
  finding.ranks =
      IsPointToPoint(operation.op) ? Ranks{operation.peer} : meeting.group().members.List();
  std::erase_if(finding.ranks, [&](int32_t number) {
    const Digest* rank = job.Find(number);
    return rank == nullptr || rank->failed_ns != 0 || 2 * rank->longest_pause_ns < waited_ns;
  });
  if (finding.ranks.empty()) return std::nullopt;
  finding.summary = absl::StrCat(RanksWithHosts(job, finding.ranks), " came to ",
                                 Describe(meeting.group(), operation),
                                 " only after its timeout of ", Duration(waited_ns));
  Locate(finding, waiter, SiteStack(waiter, operation.site));
  if (finding.location) finding.at += ", where the others waited";
  finding.waiting = WaitingLine(job, meeting);
  finding.evidence.push_back(absl::StrCat(
      RankList({finding.ranks.front()}), " saw no timeout, and once made no progress for ",
      Duration(job.Find(finding.ranks.front())->longest_pause_ns)));
  finding.advice =
      "look at what it does before that operation, or give the group a longer timeout.";
  return finding;
}

Finding DescribeBlindWait(const Job& job, const Meeting* meeting, Ranks suspects,
                          int64_t quiet_ns) {
  Finding finding{.kind = "rank_stalled", .cause = "unknown"};
  if (meeting != nullptr) {
    suspects.insert(suspects.end(), meeting->unknown.begin(), meeting->unknown.end());
    finding.step = meeting->operation().step;
    finding.waiting = WaitingLine(job, *meeting);
  }
  finding.summary = absl::StrCat("the job has stood still for ", Duration(quiet_ns),
                                 ", and the evidence on ", RankList(suspects), " is incomplete");
  finding.evidence.emplace_back(
      job.has_other_nodes
          ? "this monitor does not hear from every node"
          : "their record is missing or has gaps, their device did not answer, or they wait where "
            "stepwatch cannot see: in a CUDA graph, an unnamed group or a receive from any rank");
  finding.advice = "run `stepwatch report` on the folders of all nodes.";
  finding.suspects = std::move(suspects);
  return finding;
}

// Nobody waits for anybody: whoever is still running has stopped on its own.
void AddLoneStalls(const Job& job, const Silence& silence, const std::vector<Fate>& fates,
                   Roots& roots) {
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    const Digest* digest = job.Find(rank);
    if (digest == nullptr) continue;
    // Start-up and clean-up may be silent, but the bytes of a load or save should flow even then.
    const bool owes_bytes =
        IsBlockedIn(*digest, PhaseKind::kCheckpoint) || IsBlockedIn(*digest, PhaseKind::kLoad);
    if (!silence.started && !silence.expired && !owes_bytes) continue;
    const bool lingers = fates[rank] == Fate::kFinished && (silence.expired || owes_bytes) &&
                         (!digest->exit || digest->teardown);
    if (fates[rank] == Fate::kRunning || fates[rank] == Fate::kStopped ||
        fates[rank] == Fate::kTimedOut || lingers) {
      roots.stalled.insert(rank);
    }
  }
}

// Gloo aborts a rank that is sent more than it expects, and that is often an innocent one.
void ExcuseAborts(const Job& job, const Roots& roots, std::vector<Fate>& fates) {
  for (const Meeting* meeting : roots.disagreements) {
    for (const Arrival& arrival : meeting->present) {
      if (fates[arrival.rank] == Fate::kDied && job.Find(arrival.rank)->fatal_signal == SIGABRT) {
        fates[arrival.rank] = Fate::kStopped;
      }
    }
  }
}

// A broken link fails both of its ends. An error on one rank alone, such as NCCL finding no
// device memory, is that rank's own.
void BlameLoneFailure(const Job& job, std::vector<Fate>& fates) {
  const auto has_failed = [](const Digest* rank) {
    return rank == nullptr || rank->failed_ns != 0;
  };
  if (std::ranges::count_if(job.by_rank, has_failed) != 1) return;
  const Digest* rank = *std::ranges::find_if(job.by_rank, has_failed);
  if (rank != nullptr && rank->raised) fates[rank->identity.rank] = Fate::kDied;
}

// `finally: dist.barrier()` meets the peers' next collective, and the exception is the real cause.
void RecastCleanUps(const Job& job, std::vector<Finding>& mismatches, std::vector<Fate>& fates) {
  std::erase_if(mismatches, [&](const Finding& mismatch) {
    bool recast = false;
    for (const int32_t number : mismatch.ranks) {
      const Digest& rank = *job.Find(number);
      if (!rank.unwinding || rank.failed_ns != 0 || fates[number] == Fate::kFinished) continue;
      fates[number] = Fate::kDied;
      recast = true;
    }
    return recast;
  });
}

// The same slip often shows in several groups; the first telling is enough.
void AddIfNewBlame(std::vector<Finding>& findings, Finding finding) {
  const auto tells_same = [&](const Finding& told) { return told.ranks == finding.ranks; };
  if (std::ranges::none_of(findings, tells_same)) findings.push_back(std::move(finding));
}

bool SurvivorIsSaving(const Job& job, const WaitGraph& graph) {
  return std::ranges::any_of(job.by_rank, [&](const Digest* rank) {
    return rank != nullptr && !rank->exit && graph.WaitsOf(rank->identity.rank).empty() &&
           IsBlockedIn(*rank, PhaseKind::kCheckpoint);
  });
}

void AddStalls(const Job& job, const WaitGraph& graph, const Roots& roots, int64_t quiet_ns,
               std::vector<Finding>& findings) {
  Ranks stalled;
  Ranks doubtful;
  for (const int32_t rank : roots.stalled) {
    (MayWaitUnseen(*job.Find(rank)) ? doubtful : stalled).push_back(rank);
  }
  for (Finding& finding : DescribeStalls(job, stalled, quiet_ns)) {
    finding.waiting = graph.DescribeWaiters(finding.ranks);
    // What stops every rank at once is no rank's fault.
    if (std::ssize(stalled) == job.size() && job.size() > 1) {
      finding.ranks.clear();
      if (!findings.empty()) {
        findings.back().evidence.push_back(absl::StrCat(finding.summary, ", at ", finding.at));
        continue;
      }
    }
    findings.push_back(std::move(finding));
  }
  if (!roots.not_joined.empty()) {
    const Ranks missing(roots.not_joined.begin(), roots.not_joined.end());
    findings.push_back(DescribeRendezvous(job, missing, quiet_ns));
    const auto rendezvous = std::ranges::find_if(graph.meetings(), &Meeting::is_rendezvous);
    findings.back().waiting = rendezvous != graph.meetings().end() ? WaitingLine(job, *rendezvous)
                                                                   : graph.DescribeWaiters(missing);
  }
  if (findings.empty() && (!doubtful.empty() || !roots.blind.empty())) {
    const Meeting* meeting = roots.blind.empty() ? nullptr : roots.blind.front();
    findings.push_back(DescribeBlindWait(job, meeting, doubtful, quiet_ns));
  }
}

}  // namespace

Hangs FindHangs(const Job& job, const Silence& silence, std::vector<Fate> fates) {
  const WaitGraph graph(job, fates);
  Roots roots = FindRoots(job, graph, fates, silence.past_limit());
  const bool is_saving = SurvivorIsSaving(job, graph);
  Hangs hangs{.deadlocked = silence.past_limit() && graph.Deadlocked() && !is_saving,
              .stranded = graph.StrandsASurvivor() && !is_saving,
              .timed_out = std::ranges::any_of(graph.meetings(), &Meeting::timed_out)};
  ExcuseAborts(job, roots, fates);
  const bool overdue = hangs.timed_out || (silence.past_limit() && !silence.excused);
  const int64_t quiet_ns = std::max(silence.quiet_ns, roots.waited_ns);

  std::vector<Finding>& findings = hangs.findings;
  for (const Meeting* meeting : roots.disagreements) {
    AddIfNewBlame(findings, DescribeDisagreement(job, *meeting));
  }
  for (const Meeting* meeting : roots.uneven_ends) {
    AddIfNewBlame(findings, DescribeUnevenEnd(job, *meeting));
  }
  if (overdue || hangs.deadlocked) {
    for (const Ranks& cycle : graph.Cycles()) {
      AddIfNewBlame(findings, DescribeCycle(job, graph, cycle));
    }
  }
  RecastCleanUps(job, findings, fates);
  std::vector<Finding> deaths = DescribeDeaths(job, fates);
  if (!overdue && !deaths.empty()) {
    Roots frozen;  // of the ranks that were cut short, only these are known not to be on their way
    for (const Digest* rank : job.by_rank) {
      if (rank != nullptr && IsFrozen(*rank) && fates[rank->identity.rank] != Fate::kDied) {
        frozen.stalled.insert(rank->identity.rank);
      }
    }
    AddStalls(job, graph, frozen, quiet_ns, findings);
  }
  if (overdue) {
    if (graph.meetings().empty() && deaths.empty()) AddLoneStalls(job, silence, fates, roots);
    if (!deaths.empty()) roots.blind.clear();
    AddStalls(job, graph, roots, quiet_ns, findings);
    if (findings.empty() && deaths.empty() && !roots.stuck.empty()) {
      const Meeting& stuck = *roots.stuck.front();
      findings.push_back(
          DescribeLatecomers(job, stuck).value_or(DescribeStuck(job, stuck, quiet_ns)));
    }
  }
  for (Finding& death : deaths) {
    death.waiting = graph.DescribeWaiters(death.ranks);
    findings.push_back(std::move(death));
  }
  const bool stopped_from_outside = DescribePreemption(job, fates, false).has_value();
  if (findings.empty() && roots.failed != nullptr && !stopped_from_outside) {
    BlameLoneFailure(job, fates);
    findings = DescribeDeaths(job, fates);
    if (findings.empty()) findings.push_back(DescribeStuck(job, *roots.failed, quiet_ns));
  }
  if (std::optional<Finding> preempted = DescribePreemption(job, fates, !findings.empty())) {
    findings.push_back(std::move(*preempted));
  }
  return hangs;
}

}  // namespace stepwatch
