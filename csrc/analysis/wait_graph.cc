// Builds the graph; wait_chains.cc walks it.

#include "analysis/wait_graph.h"

#include <algorithm>

namespace stepwatch {
namespace {

bool Reduces(Op op) {
  return op == Op::kAllReduce || op == Op::kReduceScatter || op == Op::kReduce;
}

// Positive evidence that a rank is not waiting for this open operation.
bool IsBusyElsewhere(const Digest& rank, const Operation& operation) {
  const bool on_device = (operation.flags & kOnDevice) != 0;
  // NCCL's first message to a peer blocks the host while it connects.
  if (operation.merely_posted()) return !on_device || operation.seq > 0;
  if (on_device) return false;  // the host's whereabouts say nothing of the device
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

bool BlocksForCertain(const Operation& operation) {
  if (operation.state == OpState::kFailed) return true;
  if ((operation.flags & (kBackground | kSideStream)) != 0) return false;
  return operation.wait == WaitState::kWaiting || (operation.flags & kAsync) == 0;
}

Terms TermsOf(const Operation& operation) {
  return {operation.op, operation.agreed_bytes(), operation.peer,
          Reduces(operation.op) ? operation.dtype : 0};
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
        if (operation.state != OpState::kReached || group.group.generation < rank.generation) {
          continue;
        }
        if (!certain && IsBusyElsewhere(rank, operation)) continue;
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
  // It has been in this group's earlier operations, so it must know the group by another name.
  const auto finished_with_peers = [](const Operation& earlier) {
    return earlier.op != Op::kJoin && earlier.state == OpState::kFinished;
  };
  const bool is_misfiled =
      group == nullptr &&
      std::ranges::any_of(meeting.waiting.front().group->operations, finished_with_peers) &&
      !IsPointToPoint(meeting.operation().op);
  const bool is_unseen = digest == nullptr || is_misfiled ||
                         (group != nullptr ? group->missed_events : digest->lost_events > 0) ||
                         (operation != nullptr && operation->state == OpState::kUnknown) ||
                         (enqueued_only && HasStalePoller(*digest));
  meeting.trustworthy &= !is_unseen && (group != nullptr ? !group->has_unseen_work
                                                         : meeting.operation().op == Op::kJoin);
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
    return TermsOf(*arrival.operation) != TermsOf(meeting.operation());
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
  // A receive from any rank takes a message without taking its number.
  const auto takes_any = [&](int32_t rank) {
    return job_.Find(rank) != nullptr && std::ranges::count(job_.Find(rank)->partners, kNoPeer) > 0;
  };
  const bool numbers_agree = !takes_any(ours.op == Op::kRecv ? waiter.rank : ours.peer);
  const Operation* theirs = nullptr;
  for (size_t i = 0; group != nullptr && i < group->operations.size(); ++i) {
    const Operation& operation = group->operations[i];
    const bool complements = IsPointToPoint(operation.op) && operation.op != ours.op &&
                             (operation.peer == waiter.rank || operation.peer == kNoPeer);
    // NCCL ignores tags. Tags and any-source receives let Gloo pair messages out of order.
    const bool on_device = (ours.flags & kOnDevice) != 0;
    if (!complements || (!on_device && operation.tag != ours.tag)) continue;
    const bool blocked_in_it = !on_device && operation.open() && BlocksForCertain(operation);
    if ((numbers_agree && operation.seq == ours.seq) || blocked_in_it) theirs = &operation;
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
  for (const Arrival& arrival : meeting.waiting) {
    longest_ns = std::max(longest_ns, waited_ns(arrival));
  }
  const auto is_late = [&](const Arrival& arrival) { return waited_ns(arrival) < longest_ns / 4; };
  for (const Arrival& arrival : meeting.present) {
    if (arrival.operation->state == OpState::kFinished || !is_late(arrival)) continue;
    meeting.holding_up.push_back(arrival.rank);
    waits_[arrival.rank].clear();
  }
  std::erase_if(meeting.waiting, is_late);
}

}  // namespace stepwatch
