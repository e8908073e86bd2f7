#include "analysis/step_waits.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"

namespace stepwatch {
namespace {

// A shorter wait() found its operation finished, and says nothing about when.
constexpr int64_t kShortestRealWaitNs = 20'000;

bool Overlaps(uint8_t flags) { return (flags & (kAsync | kSideStream)) != 0; }

// Gloo wakes the waiting thread first, and that may end the step before the finish is recorded.
int64_t EndOf(Interval running, uint8_t flags, int64_t step_end_ns) {
  return running.end_ns == 0 && (flags & kOnDevice) == 0 ? step_end_ns : running.end_ns;
}

}  // namespace

StepWaits::Flight* StepWaits::Find(const Operation& operation) {
  const auto found = std::ranges::find(flights_ | std::views::reverse, operation.id, &Flight::id);
  return found == flights_.rend() ? nullptr : &*found;
}

void StepWaits::Reached(uint32_t group, const Operation& operation, int64_t at_ns) {
  if ((operation.flags & (kOnDevice | kSideStream)) == kOnDevice) StepStreamMoved(at_ns);
  const bool overlaps = Overlaps(operation.flags);
  is_whole_ &=
      KeepForStep(flights_, {.id = operation.id,
                             .group = group,
                             .seq = operation.seq,
                             .buffer = (operation.flags & kAsync) != 0 ? operation.tag : 0,
                             .bytes = operation.bytes,
                             .op = operation.op,
                             .flags = operation.flags,
                             .is_unseen = overlaps && !IsPointToPoint(operation.op) &&
                                          !waited_for_later_.contains({group, operation.site}),
                             .running = {at_ns, 0}});
}

void StepWaits::Finished(const Operation& operation, int64_t at_ns) {
  if (Flight* flight = Find(operation)) flight->running.end_ns = at_ns;
}

void StepWaits::WaitBegan(uint32_t group, const Operation& operation, int64_t at_ns,
                          uint8_t flags) {
  if (!Overlaps(operation.flags)) return;
  Flight* flight = Find(operation);
  if (flight == nullptr) {
    if (operation.site != 0) waited_for_later_.emplace(group, operation.site);
    is_whole_ &=
        KeepForStep(flights_, {.id = operation.id, .op = operation.op, .flags = operation.flags});
    flight = &flights_.back();
  }
  flight->waiting = {at_ns, 0};
  if ((flags & kSideStream) != 0) return;
  flight->is_unseen = false;
  flight->held = flight->waiting;
}

void StepWaits::WaitEnded(const Operation& operation, int64_t at_ns) {
  Flight* flight = Find(operation);
  if (flight == nullptr || flight->waiting.end_ns != 0) return;
  flight->waiting.end_ns = at_ns;
  if (flight->held.begin_ns != 0 && !flight->is_unseen) flight->held.end_ns = at_ns;
  if (flight->running.end_ns == 0 && flight->waiting.length_ns() >= kShortestRealWaitNs) {
    flight->running.end_ns = at_ns;
  }
}

void StepWaits::StreamWaitEnded(int64_t at_ns) {
  if (!stream_waits_.empty() && stream_waits_.back().end_ns == 0) {
    stream_waits_.back().end_ns = at_ns;
  }
}

void StepWaits::StepStreamMoved(int64_t at_ns) {
  constexpr int kLookBack = 16;  // a step may have thousands of operations, and none unseen
  for (Flight& flight : flights_ | std::views::reverse | std::views::take(kLookBack)) {
    if (!flight.is_unseen) continue;
    if ((flight.flags & kOnDevice) != 0 && flight.buffer != 0 && flight.held.end_ns == 0) {
      flight.held.end_ns = at_ns;
    }
    return;
  }
}

// With gradient accumulation a step has several rounds; each starts on the same buffer.
void StepWaits::HoldLastOfEachRound(int64_t step_end_ns) {
  struct Round {
    int32_t first_buffer = 0;
    Flight* last = nullptr;
  };
  absl::flat_hash_map<uint32_t, Round> rounds;
  for (Flight& flight : flights_) {
    if (!flight.is_unseen) continue;
    flight.held.begin_ns = flight.running.begin_ns;
    if (const int64_t end_ns = EndOf(flight.running, flight.flags, step_end_ns)) {
      flight.held.end_ns = end_ns;
    }
    Round& round = rounds[flight.group];
    if (round.last == nullptr || (flight.buffer != 0 && flight.buffer == round.first_buffer)) {
      round.first_buffer = flight.buffer;
    } else {
      flight.held.end_ns = std::max(flight.held.end_ns, std::exchange(round.last->held, {}).end_ns);
    }
    round.last = &flight;
  }
}

StepWaits::Waits StepWaits::Close(Interval step) {
  StepStreamMoved(step.end_ns);
  Intervals stalls;
  stalls.Add(stream_waits_);
  const auto is_waited_by_stream = [&](const Flight& flight) {
    return !stream_waits_.empty() && (flight.flags & kSideStream) != 0 && flight.held.begin_ns == 0;
  };
  for (Flight& flight : flights_) flight.is_unseen &= !is_waited_by_stream(flight);
  HoldLastOfEachRound(step.end_ns);

  Waits waits{.is_whole = std::exchange(is_whole_, true)};
  waits.in_collectives.reserve(flights_.size());
  waits.collectives.reserve(flights_.size());
  absl::flat_hash_map<uint32_t, int64_t> free_since_ns;
  for (const Flight& flight : flights_) {
    const bool is_message = IsPointToPoint(flight.op);
    int64_t exposed_ns = 0;
    const auto hold = [&](Interval interval) {
      exposed_ns += interval.Within(step).length_ns();
      (is_message ? waits.in_messages : waits.in_collectives).push_back(interval);
    };
    Interval running = flight.running;
    if (is_waited_by_stream(flight)) {
      const Interval open{running.begin_ns, running.end_ns != 0 ? running.end_ns : step.end_ns};
      for (const Interval& stall : stalls.Touching(open)) hold(stall.Within(open));
    } else if (Overlaps(flight.flags)) {
      hold(flight.held);
    } else {
      hold({running.begin_ns, EndOf(running, flight.flags, step.end_ns)});
    }
    if (is_message || running.begin_ns == 0) continue;
    // Time behind the group's previous collective is that one's.
    const int64_t free_ns = std::exchange(free_since_ns[flight.group], running.end_ns);
    if (free_ns < running.end_ns) running.begin_ns = std::max(running.begin_ns, free_ns);
    waits.collectives.push_back({flight.group,
                                 flight.op,
                                 {.seq = flight.seq,
                                  .bytes = static_cast<float>(flight.bytes),
                                  .seconds = static_cast<float>(Seconds(running.length_ns())),
                                  .exposed = static_cast<float>(Seconds(exposed_ns))}});
  }
  flights_.clear();
  stream_waits_.clear();
  return waits;
}

}  // namespace stepwatch
