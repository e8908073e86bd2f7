// Builds digests from made-up events, through the real first stage.
#pragma once

#include <csignal>
#include <deque>
#include <numeric>
#include <string>
#include <vector>

#include "analysis/digester.h"
#include "analysis/verdict.h"
#include "watch/report.h"

namespace stepwatch {

inline constexpr uint32_t kWorld = 1;  // the default group's id on every rank
inline constexpr int64_t kStepNs = 50 * kMillisecond;

struct OpSpec {
  Op op = Op::kAllReduce;
  uint32_t group = kWorld;
  int64_t bytes = 16;
  int line = 10;
  int32_t peer = kNoPeer;
  int32_t tag = 0;
  uint8_t flags = 0;
};

class SimulatedRank {
 public:
  struct Ref {
    uint32_t group, id;
  };

  // Each rank has a clock of its own, and the clocks are far apart.
  SimulatedRank(int32_t rank, int32_t world_size, int32_t host)
      : now_ns(kSecond * (1000 + 977 * (rank % 7))),
        digester_({.identity = {rank,
                                world_size,
                                100 + rank,
                                "n" + std::to_string(host),
                                {},
                                {.node = "n" + std::to_string(host)}},
                   .progress_ns = now_ns}) {
    Add(Group{.id = ++groups_,
              .key = 1,
              .generation = 1,
              .is_default = true,
              .name = "default",
              .members = {{{0, world_size, 1}}}});
  }

  uint32_t AddGroup(const std::string& name, const std::vector<int32_t>& members) {
    Add(Group{.id = ++groups_,
              .key = Mix(std::hash<std::string>()(name) + members.front()),
              .generation = 1,
              .name = name,
              .members = Members::Of(members)});
    return groups_;
  }

  void Add(const Note& note) { digester_.Apply(note); }

  uint32_t Emit(Event event) {
    event.time_ns = now_ns += 1000;
    digester_.Apply(EventRun{next_index_, {event}});
    return static_cast<uint32_t>(next_index_++);
  }

  uint32_t SiteAt(int line) {
    Add(Site{static_cast<uint32_t>(line), {{"/job/train.py", "main", line}}});
    return line;
  }

  Ref Enter(const OpSpec& spec = {}) {
    const bool is_message = IsPointToPoint(spec.op);
    uint32_t& count =
        counts_[{spec.group, is_message ? spec.peer : 0, is_message ? spec.op : Op{}}];
    const uint32_t seq = spec.op == Op::kJoin ? 0 : count++ + !is_message;
    return {spec.group, Emit({.value = spec.bytes,
                              .seq = seq,
                              .site = SiteAt(spec.line),
                              .group = spec.group,
                              .peer = spec.peer,
                              .tag = spec.tag,
                              .kind = EventKind::kEnqueued,
                              .op = spec.op,
                              .dtype = 6,
                              .flags = spec.flags})};
  }

  void FollowUp(EventKind kind, Ref op, uint8_t flags = 0) {
    Emit({.value = now_ns, .seq = op.id, .group = op.group, .kind = kind, .flags = flags});
  }
  void Reject(Ref collective) {
    --counts_[{collective.group, 0, Op{}}];
    FollowUp(EventKind::kRejected, collective);
  }
  void Run(const OpSpec& spec = {}, int64_t duration_ns = 0) {
    const Ref op = Enter(spec);
    now_ns += duration_ns;
    FollowUp(EventKind::kFinished, op);
  }
  // As Gloo's blocking send and recv appear.
  Ref BlockIn(Op op, int32_t peer, int32_t tag = 0) {
    const Ref ref =
        Enter({.op = op, .line = 20, .peer = peer, .tag = tag, .flags = kAsync | kFinishIsBound});
    FollowUp(EventKind::kWaitBegan, ref);
    return ref;
  }
  void EndStep() { Emit({.value = step_++, .kind = EventKind::kStepEnded}); }
  void BeginPhase(PhaseKind kind, int64_t timeout_ns = 0, uint8_t flags = 0) {
    Emit({.value = timeout_ns,
          .group = 1,
          .tag = static_cast<int32_t>(kind),
          .kind = EventKind::kPhaseBegan,
          .flags = flags});
  }
  void EndPhase(uint8_t flags = 0) {
    Emit({.group = 1, .kind = EventKind::kPhaseEnded, .flags = flags});
  }
  void Lose(uint64_t events) { next_index_ += events; }

  void Finish() {
    Emit({.kind = EventKind::kLeft});
    Add(Exit{.time_ns = now_ns, .status_known = true});
  }
  void DieOf(int signal) {
    if (signal != SIGKILL) Emit({.value = signal, .kind = EventKind::kSignal});
    Add(Exit{.time_ns = now_ns, .status_known = true, .signal = signal});
  }
  void FailIn(Ref op, uint8_t flags = 0) {
    FollowUp(EventKind::kFailed, op, flags);
    Add(Raised{now_ns, "RuntimeError", "connection closed", {}, true});
    Add(Exit{.time_ns = now_ns, .status_known = true, .code = 1});
  }

  const Digest& Observe() {
    Add(Tick{.now_ns = now_ns,
             .poller_seen_ns = poller_seen_ns,
             .wrote_ns = wrote_ns,
             .events = next_index_});
    return digester_.digest();
  }

  int64_t now_ns;
  int64_t poller_seen_ns = 0;
  int64_t wrote_ns = 0;

 private:
  Digester digester_;
  uint64_t next_index_ = 0;
  uint32_t groups_ = 0;
  int64_t step_ = 0;
  std::map<std::tuple<uint32_t, int32_t, Op>, uint32_t> counts_;
};

class SimulatedJob {
 public:
  explicit SimulatedJob(int32_t world_size, int32_t ranks_a_host = 1) {
    for (int32_t rank = 0; rank < world_size; ++rank) {
      ranks_.emplace_back(rank, world_size, rank / ranks_a_host);
    }
  }

  SimulatedRank& operator[](int32_t rank) { return ranks_[rank]; }
  auto begin() { return ranks_.begin(); }
  auto end() { return ranks_.end(); }

  // Healthy steps of one all_reduce each.
  void Train(int steps) {
    for (SimulatedRank& rank : ranks_) {
      for (int step = 0; step < steps; ++step) {
        rank.now_ns += kStepNs;
        rank.Run();
        rank.EndStep();
      }
    }
  }
  void Pass(int64_t duration_ns) {
    for (SimulatedRank& rank : ranks_) rank.now_ns += duration_ns;
  }

  Job Observe() {
    std::vector<const Digest*> digests;
    for (SimulatedRank& rank : ranks_) digests.push_back(&rank.Observe());
    return JobOf(digests, limits);
  }
  Verdict Judge() { return stepwatch::Judge(Observe(), Scope::kWholeRun); }
  Verdict JudgeAfter(int64_t seconds) {
    Pass(seconds * kSecond);
    return Judge();
  }

  Limits limits;

 private:
  std::deque<SimulatedRank> ranks_;
};

// "rank_stalled/data[2]; straggler/compute[1]"
inline std::string Gist(const Verdict& verdict) {
  std::string gist;
  for (const Finding& finding : verdict.findings) {
    gist += (gist.empty() ? "" : "; ") + finding.kind + "/" + finding.cause + "[";
    for (const int32_t rank : finding.ranks) {
      gist += (gist.back() == '[' ? "" : ",") + std::to_string(rank);
    }
    gist += "]";
  }
  return gist;
}

}  // namespace stepwatch
