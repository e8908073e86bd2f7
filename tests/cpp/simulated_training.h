// Runs a script on each rank of a simulated job, with the waits that real ranks would have.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "simulated_job.h"

namespace stepwatch {

// One rank's step. Times are in milliseconds, and `line` is where the call is.
class Script {
 public:
  void Compute(double ms) { actions.push_back({Action::kCompute, ms}); }
  void Collect(double ms) { actions.push_back({Action::kCollect, ms}); }
  void Load(double ms) { actions.push_back({Action::kPhase, ms, {.line = 5}, "data"}); }
  void InPhase(const std::string& name, double ms, int line = 6) {
    actions.push_back({Action::kPhase, ms, {.line = line}, name});
  }
  void Save(double ms) { InPhase("checkpoint", ms); }
  // It ends `transfer_ms` after the last member has come.
  void Meet(const OpSpec& spec = {}, double transfer_ms = 0.1) {
    actions.push_back({Action::kMeet, transfer_ms, spec});
  }
  void Send(int32_t peer) { actions.push_back({Action::kSend, 0, {.peer = peer}}); }
  void Receive(int32_t peer) { actions.push_back({Action::kReceive, 0, {.peer = peer}}); }

  // One stage of a 1F1B schedule. A neighbour of -1 is none.
  void OneForwardOneBackward(int32_t previous, int32_t next, int later_stages, int micro_batches,
                             double ms_each) {
    const auto pass = [&](int32_t from, double ms, int32_t to) {
      if (from >= 0) Receive(from);
      Compute(ms);
      if (to >= 0) Send(to);
    };
    for (int turn = 0; turn < micro_batches + later_stages; ++turn) {
      if (turn < micro_batches) pass(previous, ms_each / 3, next);
      if (turn >= later_stages) pass(next, 2 * ms_each / 3, previous);
    }
  }

  struct Action {
    enum Kind { kCompute, kCollect, kPhase, kMeet, kSend, kReceive } kind;
    double ms = 0;
    OpSpec spec;
    std::string phase;
  };
  std::vector<Action> actions;
  int32_t rank = 0;
  int step = 0;
};

class SimulatedTraining {
 public:
  using Body = std::function<void(Script&)>;

  explicit SimulatedTraining(int32_t size, int32_t ranks_a_host = 1)
      : job(size, ranks_a_host), size_(size) {
    for (SimulatedRank& rank : job) epochs_ns_.push_back(rank.now_ns);
  }

  // Splits the ranks into groups by `colour`. The id is the same on all ranks.
  uint32_t Split(const std::string& name, const std::function<int32_t(int32_t)>& colour) {
    std::map<int32_t, std::vector<int32_t>> members;
    for (int32_t rank = 0; rank < size_; ++rank) members[colour(rank)].push_back(rank);
    uint32_t id = 0;
    for (int32_t rank = 0; rank < size_; ++rank) {
      id = job[rank].AddGroup(name, members[colour(rank)]);
    }
    return id;
  }

  // Returns the mean step, in seconds.
  double Run(int steps, const Body& body) {
    const int64_t began_ns = job[0].now_ns;
    for (int step = 0; step < steps; ++step, ++step_) RunStep(body);
    return Seconds(job[0].now_ns - began_ns) / steps;
  }

  SimulatedJob job;

 private:
  struct Meeting {
    std::vector<int32_t> present;
    int64_t latest_ns = 0;
  };
  struct Progress {
    Script script;
    size_t next = 0;
    std::optional<SimulatedRank::Ref> blocked_in;
  };

  static int64_t FromMs(double ms) { return Nanoseconds(ms / 1000); }
  int64_t Now(int32_t rank) { return job[rank].now_ns - epochs_ns_[rank]; }
  void WaitUntil(int32_t rank, int64_t time_ns) {
    job[rank].now_ns = std::max(job[rank].now_ns, epochs_ns_[rank] + time_ns);
  }

  void RunStep(const Body& body) {
    ranks_.assign(size_, {});
    for (int32_t rank = 0; rank < size_; ++rank) {
      ranks_[rank].script.rank = rank;
      ranks_[rank].script.step = step_;
      body(ranks_[rank].script);
    }
    for (bool moved = true; std::exchange(moved, false);) {
      for (int32_t rank = 0; rank < size_; ++rank) {
        while (ranks_[rank].next < ranks_[rank].script.actions.size() && Act(rank)) moved = true;
      }
    }
    for (int32_t rank = 0; rank < size_; ++rank) {
      if (ranks_[rank].blocked_in) throw std::logic_error("the script deadlocks");
      job[rank].EndStep();
    }
  }

  bool Act(int32_t number) {
    Progress& progress = ranks_[number];
    const Script::Action& action = progress.script.actions[progress.next];
    SimulatedRank& rank = job[number];
    switch (action.kind) {
      case Script::Action::kMeet:
        return !progress.blocked_in && Arrive(number, action);
      case Script::Action::kReceive: {
        if (!progress.blocked_in) progress.blocked_in = rank.BlockIn(Op::kRecv, action.spec.peer);
        std::deque<int64_t>& sent = messages_[{action.spec.peer, number}];
        if (sent.empty()) return false;
        WaitUntil(number, sent.front());
        sent.pop_front();
        rank.FollowUp(EventKind::kWaitEnded, *std::exchange(progress.blocked_in, {}));
        break;
      }
      case Script::Action::kSend:
        rank.FollowUp(EventKind::kWaitEnded, rank.BlockIn(Op::kSend, action.spec.peer));
        messages_[{number, action.spec.peer}].push_back(Now(number));
        break;
      case Script::Action::kPhase:
        RunPhase(rank, action);
        break;
      default:
        rank.now_ns += FromMs(action.ms);
        if (action.kind == Script::Action::kCollect && action.ms > 0) {
          rank.Emit({.value = FromMs(action.ms), .kind = EventKind::kGcPause});
        }
    }
    ++progress.next;
    return true;
  }

  void RunPhase(SimulatedRank& rank, const Script::Action& action) {
    const uint32_t label = labels_.emplace(action.phase, labels_.size() + 1).first->second;
    const PhaseKind kind = action.phase == "data"         ? PhaseKind::kData
                           : action.phase == "checkpoint" ? PhaseKind::kCheckpoint
                                                          : PhaseKind::kUser;
    rank.Add(Label{label, action.phase});
    rank.Emit({.site = rank.SiteAt(action.spec.line),
               .group = label,
               .tag = static_cast<int32_t>(kind),
               .kind = EventKind::kPhaseBegan});
    rank.now_ns += FromMs(action.ms);
    rank.Emit({.group = label, .kind = EventKind::kPhaseEnded});
  }

  bool Arrive(int32_t number, const Script::Action& action) {
    ranks_[number].blocked_in = job[number].Enter(action.spec);
    const Group& group = job[number].Observe().groups[action.spec.group - 1].group;
    Meeting& meeting = meetings_[group.key];
    meeting.present.push_back(number);
    meeting.latest_ns = std::max(meeting.latest_ns, Now(number));
    if (std::ssize(meeting.present) < group.members.size()) return false;
    for (const int32_t member : meeting.present) {
      WaitUntil(member, meeting.latest_ns + FromMs(action.ms));
      job[member].FollowUp(EventKind::kFinished, *std::exchange(ranks_[member].blocked_in, {}));
      ++ranks_[member].next;
    }
    meeting = {};
    return true;
  }

  const int32_t size_;
  int step_ = 0;
  std::vector<int64_t> epochs_ns_;
  std::vector<Progress> ranks_;
  std::map<uint64_t, Meeting> meetings_;
  std::map<std::pair<int32_t, int32_t>, std::deque<int64_t>> messages_;
  std::map<std::string, uint32_t> labels_;
};

}  // namespace stepwatch
