// Works out where the time of each step of one rank went.
//
// On a device the host runs ahead, so a step is first gathered in the host's order, and closed when
// the device gets to its end. What the host did counts only from when the device got there.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "analysis/intervals.h"
#include "analysis/step_waits.h"
#include "record/digest.h"

namespace stepwatch {

struct TimedStep {
  StepSummary summary;
  float saving = 0;
  std::vector<int32_t> partners;                     // in messages
  std::vector<std::pair<Stretch, float>> stretches;  // with their seconds; one may recur
  std::vector<TimedCollective> collectives;
};

class StepTimer {
 public:
  // In the host's order, from the thread that runs the steps. `id` is the event's.
  void Passed(uint32_t id, const Event& event);
  void Enqueued(uint32_t id, const Event& event, int32_t peer, int64_t group_size);
  void PhaseBegan(uint32_t id, const Event& event);
  void PhaseEnded(uint32_t id, const Event& event);
  void GcPause(const Event& event);
  void Saved(int64_t duration_ns) { host_step_.saving_ns += duration_ns; }
  void EndOnHost(uint32_t id, const Event& event, int64_t ordinal);

  // In the order of the clock that times the step. `at_ns` is 0 if it was not sampled.
  void Reached(uint32_t group, const Operation& operation, int64_t at_ns);
  void PointReached(uint32_t id, int64_t at_ns);
  StepWaits& waits() { return waits_; }
  // Nothing if the step's start or end is unknown.
  std::optional<TimedStep> Close(uint32_t id, int64_t at_ns);

  // The device will never report the end of this step.
  void Abandon(uint32_t id);

  int64_t steps_open() const { return std::ranges::count(open_steps_, false, &Step::abandoned); }

 private:
  // Where a stretch begins.
  struct Point {
    uint32_t id = 0;
    uint32_t site = 0;
    uint32_t phase = 0;
    int64_t time_ns = 0;
  };
  struct Pause {
    uint32_t id = 0;  // of the event at its start
    Interval interval;
  };
  struct Phase {
    Point start;
    PhaseKind kind{};
  };
  struct Step {
    uint32_t id = 0;
    uint32_t end_site = 0;
    bool on_device = false;
    bool abandoned = false;
    int64_t saving_ns = 0;
    StepSummary summary;
    std::vector<int32_t> partners;
    std::vector<Point> points;
    std::vector<Pause> data;
    std::vector<Pause> gc;
  };

  std::optional<int64_t> TimeOf(const Step& step, uint32_t id, int64_t host_ns) const;
  std::vector<Interval> Exposed(const Step& step, const std::vector<Pause>& pauses) const;
  void TimeParts(const Step& step, Interval span, const StepWaits::Waits& waits,
                 TimedStep& timed) const;

  Step host_step_;
  // Of this step only: a phase around the whole loop says nothing about where time goes.
  std::vector<Phase> open_phases_;
  std::vector<uint32_t> labels_;
  std::vector<uint32_t> previous_labels_;

  std::deque<Step> open_steps_;
  StepWaits waits_;
  absl::flat_hash_map<uint32_t, int64_t> device_times_ns_;
  int64_t previous_end_ns_ = 0;
  uint32_t previous_end_site_ = 0;
};

}  // namespace stepwatch
