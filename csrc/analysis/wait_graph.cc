#include "analysis/wait_graph.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

bool Reduces(Op op) {
  return op == Op::kAllReduce || op == Op::kReduceScatter || op == Op::kReduce;
}

bool BlocksForCertain(const Operation& operation) {
  return operation.state == OpState::kFailed || operation.wait == WaitState::kWaiting ||
         (operation.flags & kAsync) == 0;
}

// Positive evidence that a rank with asynchronous work in flight is not waiting for it.
bool IsBusyElsewhere(const Digest& rank) {
  if (!rank.device.empty()) return false;  // the host's whereabouts say nothing of the device
  if (FindPhase(rank, PhaseKind::kData) != nullptr) return true;
  const Sample* sample = CurrentSample(rank);
  if (sample == nullptr) return false;
  const std::string& syscall = sample->process.syscall;
  return sample->process.state == 'R' || (!syscall.empty() && syscall != "futex");
}

int64_t WaitedNs(const Operation& operation, const Digest& rank) {
  const bool failed = operation.state == OpState::kFailed;
  return (failed ? operation.finished_ns : ObservedNs(rank)) - operation.enqueued_ns;
}

}  // namespace

bool Compatible(const Operation& a, const Operation& b) {
  return a.op == b.op && a.agreed_bytes() == b.agreed_bytes() && a.peer == b.peer &&
         (a.dtype == b.dtype || !Reduces(a.op));
}

Ranks RanksOf(const std::vector<Arrival>& arrivals) {
  Ranks ranks;
  for (const Arrival& arrival : arrivals) ranks.push_back(arrival.rank);
  return ranks;
}

WaitGraph::WaitGraph(const Job& job, const std::vector<Fate>& fates)
    : job_(job), fates_(fates), waits_(job.size()), held_up_by_(job.size()) {
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    for (const GroupState& group : rank->groups) {
      group_by_rank_and_key_[{rank->identity.rank, group.group.key}] = &group;
    }
    AddWaits(*rank);
  }
  for (size_t index = 0; index < meetings_.size(); ++index) {
    Meeting& meeting = meetings_[index];
    IsPointToPoint(meeting.operation().op) ? ConveneMessage(meeting) : Convene(meeting);
    if (meeting.timed_out && !meeting.disagree) SingleOutLatecomers(index);
    // No latecomer could save such a meeting, so none is to blame for it.
    if (meeting.disagree || !meeting.gone.empty()) meeting.holding_up.clear();
    for (const int32_t rank : meeting.holding_up) held_up_by_[rank].push_back(index);
  }
  // A dead rank's operations were needed only to see whether it died of a disagreement.
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    if (fates[rank] == Fate::kDied) waits_[rank].clear();
  }
}

const GroupState* WaitGraph::GroupOf(int32_t rank, uint64_t key) const {
  const auto found = group_by_rank_and_key_.find(std::pair(rank, key));
  return found == group_by_rank_and_key_.end() ? nullptr : found->second;
}

void WaitGraph::AddWaits(const Digest& rank) {
  const int32_t number = rank.identity.rank;
  const bool exited_cleanly = fates_[number] == Fate::kFinished && rank.exit && !rank.teardown;
  if (exited_cleanly || IsFrozen(rank)) return;
  for (const GroupState& group : rank.groups) {
    if (group.group.members.runs.empty()) continue;
    bool has_collective = false;
    for (const Operation& operation : group.operations) {
      const bool failed = operation.state == OpState::kFailed;
      const bool certain = BlocksForCertain(operation);
      const bool is_message = IsPointToPoint(operation.op);
      if (!failed) {
        if (operation.state != OpState::kReached || group.group.generation < rank.generation)
          continue;
        if (!certain && ((operation.flags & kFinishIsBound) != 0 || IsBusyElsewhere(rank)))
          continue;
        if ((operation.flags & kOnDevice) != 0 && HasStalePoller(rank)) continue;
      }
      if (rank.failed_ns != 0 && operation.enqueued_ns > rank.failed_ns) continue;
      if (!is_message && has_collective) {
        // It is queued behind the group's first open collective, so that one is the real wait.
        const auto first =
            std::find_if(waits_[number].rbegin(), waits_[number].rend(),
                         [](const Wait& w) { return !IsPointToPoint(w.operation->op); });
        first->certain |= certain;
        meetings_[first->meeting].failed |= failed;
        meetings_[first->meeting].timed_out |= (operation.flags & kTimedOut) != 0;
        continue;
      }
      has_collective |= !is_message;

      size_t index = meetings_.size();
      if (!is_message) {
        index = meeting_by_key_and_seq_.try_emplace({group.group.key, operation.seq}, index)
                    .first->second;
      }
      Meeting& meeting = index < meetings_.size() ? meetings_[index] : meetings_.emplace_back();
      meeting.waiting.push_back({number, &group, &operation});
      const bool watchdog = fates_[number] == Fate::kTimedOut;
      meeting.failed |= failed || watchdog || fates_[number] == Fate::kDied;
      meeting.timed_out |= watchdog || (operation.flags & kTimedOut) != 0;
      waits_[number].push_back({index, &operation, certain});
    }
  }
}

// `operation` is the rank's side of the meeting, if it has enqueued that.
void WaitGraph::Place(Meeting& meeting, int32_t rank, const GroupState* group,
                      const Operation* operation) {
  const Digest* digest = job_.Find(rank);
  const bool enqueued_only = operation != nullptr && operation->state == OpState::kEnqueued;
  const bool is_out = digest != nullptr && (IsFrozen(*digest) || fates_[rank] == Fate::kDied);
  const bool is_unseen = digest == nullptr ||
                         (group != nullptr ? group->missed_events : digest->lost_events > 0) ||
                         (operation != nullptr && operation->state == OpState::kUnknown) ||
                         (enqueued_only && HasStalePoller(*digest));
  meeting.trustworthy &= !is_unseen && !(group != nullptr && group->has_unseen_work);
  if (operation != nullptr && !enqueued_only) meeting.present.push_back({rank, group, operation});

  if (is_out) {
    meeting.holding_up.push_back(rank);
  } else if (is_unseen) {
    meeting.unknown.push_back(rank);
  } else if (operation == nullptr || enqueued_only) {
    const bool is_gone =
        operation == nullptr && fates_[rank] == Fate::kFinished && !meeting.is_rendezvous();
    (is_gone ? meeting.gone : meeting.holding_up).push_back(rank);
  }
}

void WaitGraph::Convene(Meeting& meeting) {
  const uint32_t seq = meeting.operation().seq;
  for (const int32_t member : meeting.group().members.List()) {
    const GroupState* group = GroupOf(member, meeting.group().key);
    const Operation* theirs = nullptr;
    if (group != nullptr) {
      for (const Operation& operation : group->operations) {
        if (operation.seq == seq && !IsPointToPoint(operation.op)) theirs = &operation;
      }
      if (theirs == nullptr && group->next_seq > seq) continue;  // long past it
    }
    Place(meeting, member, group, theirs);
  }
  meeting.disagree = std::ranges::any_of(meeting.present, [&](const Arrival& arrival) {
    return !Compatible(*arrival.operation, meeting.operation());
  });
}

void WaitGraph::ConveneMessage(Meeting& meeting) {
  const Arrival waiter = meeting.waiting.front();
  const Operation& ours = *waiter.operation;
  meeting.present.push_back(waiter);
  if (ours.peer == kNoPeer) {
    // Any member may send, so no one of them is known to be at fault.
    meeting.unknown = meeting.group().members.List();
    std::erase(meeting.unknown, waiter.rank);
    meeting.trustworthy = false;
    return;
  }
  const GroupState* group = GroupOf(ours.peer, meeting.group().key);
  const Operation* theirs = nullptr;
  for (size_t i = 0; group != nullptr && i < group->operations.size(); ++i) {
    const Operation& operation = group->operations[i];
    const bool complements = IsPointToPoint(operation.op) && operation.op != ours.op &&
                             (operation.peer == waiter.rank || operation.peer == kNoPeer);
    // NCCL ignores tags. Tags and any-source receives let Gloo pair messages out of order.
    const bool on_device = (ours.flags & kOnDevice) != 0;
    if (!complements || (!on_device && operation.tag != ours.tag)) continue;
    const bool blocked_in_it = !on_device && operation.open() && BlocksForCertain(operation);
    if ((operation.seq == ours.seq && operation.peer != kNoPeer) || blocked_in_it)
      theirs = &operation;
  }
  Place(meeting, ours.peer, group, theirs);
  meeting.trustworthy &= !waiter.group->has_unseen_work;
  // A receive may offer more room than the message needs.
  meeting.disagree =
      meeting.present.size() == 2 &&
      (ours.op == Op::kSend ? ours.bytes > theirs->bytes : ours.bytes < theirs->bytes);
}

// A rank that came just after the others gave up has a failed operation too, but is no victim.
void WaitGraph::SingleOutLatecomers(size_t index) {
  Meeting& meeting = meetings_[index];
  const auto waited_ns = [&](const Arrival& arrival) {
    return WaitedNs(*arrival.operation, *job_.Find(arrival.rank));
  };
  if (!meeting.holding_up.empty() || !meeting.unknown.empty()) return;
  int64_t longest_ns = 0;
  for (const Arrival& arrival : meeting.waiting)
    longest_ns = std::max(longest_ns, waited_ns(arrival));
  const auto is_late = [&](const Arrival& arrival) { return waited_ns(arrival) < longest_ns / 4; };
  for (const Arrival& arrival : meeting.present) {
    if (arrival.operation->state == OpState::kFinished || !is_late(arrival)) continue;
    meeting.holding_up.push_back(arrival.rank);
    waits_[arrival.rank].clear();
  }
  std::erase_if(meeting.waiting, is_late);
}

// Peels off every rank whose waits could all still end; the rest wait on a cycle. With
// `only_certain`, doubtful waits are left out and a hopeless meeting counts as a cycle does.
std::vector<bool> WaitGraph::Entangled(bool only_certain) const {
  std::vector<size_t> ranks_missing(meetings_.size());
  std::vector<size_t> waits_left(job_.size());
  std::vector<Ranks> waiters(meetings_.size());
  for (size_t index = 0; index < meetings_.size(); ++index) {
    const Meeting& meeting = meetings_[index];
    ranks_missing[index] = meeting.holding_up.size();
    if (!only_certain) continue;
    const bool has_dead_member = std::ranges::any_of(
        meeting.holding_up, [&](int32_t rank) { return job_.Find(rank)->exit.has_value(); });
    const bool hopeless = meeting.disagree || !meeting.gone.empty() || has_dead_member;
    ranks_missing[index] += hopeless;
    for (const Arrival& arrival : meeting.waiting) {
      // Whatever else the rank does meanwhile, it cannot do without a collective's result.
      const bool needed = hopeless && !IsPointToPoint(arrival.operation->op);
      const auto& waits = waits_[arrival.rank];
      const auto wait = std::ranges::find(waits, index, &Wait::meeting);
      if (wait != waits.end() && (wait->certain || needed) && meeting.trustworthy &&
          arrival.operation->state != OpState::kFailed && !meeting.is_rendezvous()) {
        waiters[index].push_back(arrival.rank);
      }
    }
  }
  for (int32_t rank = 0; !only_certain && rank < job_.size(); ++rank) {
    for (const Wait& wait : waits_[rank]) waiters[wait.meeting].push_back(rank);
  }
  for (size_t index = 0; index < meetings_.size(); ++index) {
    for (const int32_t rank : waiters[index]) waits_left[rank] += ranks_missing[index] > 0;
  }

  Ranks freed;
  for (int32_t rank = 0; rank < job_.size(); ++rank) {
    if (waits_left[rank] == 0) freed.push_back(rank);
  }
  std::vector<bool> entangled(job_.size(), true);
  for (size_t next = 0; next < freed.size(); ++next) {
    entangled[freed[next]] = false;
    for (const size_t index : held_up_by_[freed[next]]) {
      if (--ranks_missing[index] > 0) continue;
      for (const int32_t rank : waiters[index]) {
        if (--waits_left[rank] == 0) freed.push_back(rank);
      }
    }
  }
  return entangled;
}

bool WaitGraph::Deadlocked() const { return std::ranges::count(Entangled(true), true) > 0; }

std::vector<Ranks> WaitGraph::Cycles() const {
  // Of the entangled ranks, peel off those that no entangled rank waits for.
  std::vector<bool> in_cycle = Entangled(false);
  std::vector<size_t> waiters_left(meetings_.size());
  std::vector<size_t> needed_by(job_.size());
  for (int32_t rank = 0; rank < job_.size(); ++rank) {
    if (!in_cycle[rank]) continue;
    for (const Wait& wait : waits_[rank]) {
      if (waiters_left[wait.meeting]++ > 0) continue;
      for (const int32_t absent : meetings_[wait.meeting].holding_up) ++needed_by[absent];
    }
  }
  Ranks bystanders;
  for (int32_t rank = 0; rank < job_.size(); ++rank) {
    if (in_cycle[rank] && needed_by[rank] == 0) bystanders.push_back(rank);
  }
  for (size_t next = 0; next < bystanders.size(); ++next) {
    in_cycle[bystanders[next]] = false;
    for (const Wait& wait : waits_[bystanders[next]]) {
      if (--waiters_left[wait.meeting] > 0) continue;
      for (const int32_t absent : meetings_[wait.meeting].holding_up) {
        if (--needed_by[absent] == 0 && in_cycle[absent]) bystanders.push_back(absent);
      }
    }
  }

  std::vector<Ranks> cycles;
  std::vector<bool> visited(meetings_.size());
  for (int32_t start = 0; start < job_.size(); ++start) {
    if (!in_cycle[start]) continue;
    in_cycle[start] = false;
    Ranks& cycle = cycles.emplace_back(1, start);
    const auto visit = [&](size_t index) {
      if (visited[index]) return;
      visited[index] = true;
      for (const Ranks& ranks : {meetings_[index].holding_up, RanksOf(meetings_[index].waiting)}) {
        for (const int32_t rank : ranks) {
          if (in_cycle[rank]) cycle.push_back(rank);
          in_cycle[rank] = false;
        }
      }
    };
    for (size_t next = 0; next < cycle.size();
         ++next) {  // NOLINT(modernize-loop-convert): it grows
      for (const Wait& wait : waits_[cycle[next]]) visit(wait.meeting);
      for (const size_t index : held_up_by_[cycle[next]]) visit(index);
    }
    std::ranges::sort(cycle);
  }
  return cycles;
}

std::string WaitGraph::DescribeWaiters(const Ranks& roots) const {
  constexpr size_t kMostClauses = 4;
  std::vector<std::string> clauses;
  std::vector<bool> named(job_.size());
  std::vector<bool> visited(meetings_.size());
  for (const int32_t root : roots) named[root] = true;
  Ranks queue = roots;
  Ranks others;
  for (size_t next = 0; next < queue.size(); ++next) {
    for (const size_t index : held_up_by_[queue[next]]) {
      if (visited[index]) continue;
      visited[index] = true;
      Ranks ranks = RanksOf(meetings_[index].waiting);
      std::erase_if(ranks, [&](int32_t rank) { return named[rank]; });
      for (const int32_t rank : ranks) named[rank] = true;
      queue.insert(queue.end(), ranks.begin(), ranks.end());
      if (ranks.empty()) continue;
      if (clauses.size() == kMostClauses) {
        others.insert(others.end(), ranks.begin(), ranks.end());
        continue;
      }
      const Arrival& first = *std::ranges::find(meetings_[index].waiting, ranks[0], &Arrival::rank);
      clauses.push_back(absl::StrCat(RankList(ranks),
                                     next < roots.size() ? " in " : " behind them in ",
                                     Describe(first.group->group, *first.operation),
                                     SiteSuffix(*job_.Find(first.rank), first.operation->site)));
    }
  }
  if (!others.empty()) clauses.push_back(RankList(others) + " in other operations");
  return absl::StrJoin(clauses, "; ");
}

}  // namespace stepwatch
