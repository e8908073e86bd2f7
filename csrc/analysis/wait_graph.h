// Who waits for whom. Ranks wait in meetings, and meetings wait for the ranks that have not come,
// so the graph stays linear in the size of the job. A failed operation counts as still waiting:
// that keeps the picture as it was before the first error tore the job down.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "analysis/fates.h"
#include "analysis/job.h"

namespace stepwatch {

struct Arrival {
  int32_t rank = 0;
  const GroupState* group = nullptr;
  const Operation* operation = nullptr;
};

// One collective, or one message.
struct Meeting {
  std::vector<Arrival> waiting;  // never empty
  std::vector<Arrival> present;  // all that entered it, whether or not they are still in it
  Ranks holding_up;              // absent, frozen or dead
  Ranks gone;                    // absent, and finished for good
  Ranks unknown;                 // no record, lost events or a stale poller
  bool disagree = false;         // on the operation, its size, its type or its root
  bool failed = false;
  bool timed_out = false;
  bool trustworthy = true;  // nothing of its group was captured, lost or stale

  const Group& group() const { return waiting.front().group->group; }
  const Operation& operation() const { return *waiting.front().operation; }
  bool is_rendezvous() const { return operation().op == Op::kJoin && group().is_default; }
};

struct Wait {
  size_t meeting = 0;
  const Operation* operation = nullptr;
  bool certain = false;  // else the rank may be busy with other work meanwhile
};

// What the members of a collective must agree on: operation, size, root and type.
using Terms = std::tuple<Op, int64_t, int32_t, uint8_t>;
Terms TermsOf(const Operation& operation);
Ranks RanksOf(const std::vector<Arrival>& arrivals);
bool BlocksForCertain(const Operation& operation);

class WaitGraph {
 public:
  WaitGraph(const Job& job, const std::vector<Fate>& fates);

  const std::vector<Meeting>& meetings() const { return meetings_; }
  const std::vector<Wait>& WaitsOf(int32_t rank) const { return waits_[rank]; }

  // Sets of ranks that wait for each other.
  std::vector<Ranks> Cycles() const;
  // Whether some rank is provably blocked for ever.
  bool Deadlocked() const;
  // Whether a rank that nothing has begun to stop waits for one that has exited.
  bool StrandsASurvivor() const;
  // "rank 4 in all_reduce #9065 of group tp (train.py:131); ranks 0-3 behind it in ..."
  std::string DescribeWaiters(const Ranks& roots) const;

 private:
  void AddWaits(const Digest& rank);
  void Convene(Meeting& meeting);
  void ConveneMessage(Meeting& meeting);
  void Place(Meeting& meeting, int32_t rank, const GroupState* group, const Operation* operation);
  void SingleOutLatecomers(size_t index);
  const GroupState* GroupOf(int32_t rank, uint64_t key) const;
  std::vector<bool> Entangled(bool only_certain) const;

  const Job& job_;
  const std::vector<Fate>& fates_;
  std::vector<Meeting> meetings_;
  std::vector<std::vector<Wait>> waits_;
  std::vector<std::vector<size_t>> held_up_by_;
  absl::flat_hash_map<std::pair<uint64_t, uint32_t>, size_t> meeting_by_key_and_seq_;
  absl::flat_hash_map<std::pair<int32_t, uint64_t>, const GroupState*> group_by_rank_and_key_;
};

}  // namespace stepwatch
