// Works out when communication held one rank's step up. All times are on the clock that times it.
//
// A blocking operation, or a wait() on an asynchronous one, counts whole. One on a side stream
// counts while the step's stream waits for another. Others that overlap with compute (DDP's
// buckets) are waited for invisibly. Of those only the last of each round counts, because its
// duration already holds all the lateness before it.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "analysis/intervals.h"
#include "record/digest.h"

namespace stepwatch {

struct TimedCollective {
  uint32_t group = 0;
  Op op{};
  Timing timing;  // without its ordinal
};

class StepWaits {
 public:
  struct Waits {
    std::vector<Interval> in_collectives;
    std::vector<Interval> in_messages;
    std::vector<TimedCollective> collectives;
    bool is_whole = true;
  };

  void Reached(uint32_t group, const Operation& operation, int64_t at_ns);
  void Finished(const Operation& operation, int64_t at_ns);
  void WaitBegan(uint32_t group, const Operation& operation, int64_t at_ns, uint8_t flags);
  void WaitEnded(const Operation& operation, int64_t at_ns);
  void StreamWaitBegan(int64_t at_ns) { is_whole_ &= KeepForStep(stream_waits_, {at_ns, 0}); }
  void StreamWaitEnded(int64_t at_ns);
  // A device reports no exact finish for asynchronous work, so the stream's next mark stands in.
  void StepStreamMoved(int64_t at_ns);

  // A wait of this step was not seen.
  void Miss() { is_whole_ = false; }

  Waits Close(Interval step);

 private:
  struct Flight {
    uint32_t id = 0;
    uint32_t group = 0;
    uint32_t seq = 0;
    int32_t buffer = 0;
    int64_t bytes = 0;
    Op op{};
    uint8_t flags = 0;
    bool is_unseen = false;  // it overlaps with compute, and no wait for it has been seen
    Interval running;        // each `end_ns` is 0 until it is known
    Interval waiting;        // in wait()
    Interval held;           // when it held the step up
  };

  Flight* Find(const Operation& operation);
  void HoldLastOfEachRound(int64_t step_end_ns);

  std::vector<Flight> flights_;
  std::vector<Interval> stream_waits_;
  bool is_whole_ = true;
  // Groups and sites whose operations the script waits for in a later step.
  absl::flat_hash_set<std::pair<uint32_t, uint32_t>> waited_for_later_;
};

}  // namespace stepwatch
