// The first stage of the analysis: streams one rank's events and notes into its digest.
#pragma once

#include <algorithm>

#include "analysis/habits.h"
#include "analysis/step_timer.h"
#include "record/digest.h"
#include "record/ring.h"

namespace stepwatch {

class Digester {
 public:
  explicit Digester(Digest snapshot);

  // Takes the digest that the monitor had at this point.
  void Restore(Digest snapshot);
  // Unreadable bytes may have held anything of this rank's.
  void Doubt() { digest_.lost_events = std::max<uint64_t>(digest_.lost_events, 1); }
  void Apply(const Note& note);
  void Apply(const EventRun& run);

  const Digest& digest() const { return digest_; }
  Digest Take() { return std::move(digest_); }

 private:
  void Apply(const Event& event, uint32_t id);
  void SkipTo(uint64_t index);
  void Enqueue(const Event& event, uint32_t id);
  void FollowUp(const Event& event);
  void Finish(GroupState& group, Operation& operation, int64_t at_ns);
  void Fail(Operation& operation, const Event& event);
  void FailGroup(const Event& event);
  void GoOnAfterFailure(int64_t now_ns);
  void ForgetFailures();
  void ForgetUnwinding(int64_t now_ns);
  void EndStep(const Event& event, uint32_t id);
  void CloseStep(uint32_t id, int64_t at_ns);
  void BeginPhase(const Event& event, uint32_t id);
  void EndPhase(const Event& event, uint32_t id);
  void Signal(const Event& event);
  void Progress(int64_t now_ns, uint8_t flags = 0);
  void Depart(std::optional<Departure> departure);
  void TearDown(const Teardown& teardown);
  void Define(const Group& group);

  Digest digest_;
  Habits habits_;
  StepTimer timer_;
};

}  // namespace stepwatch
