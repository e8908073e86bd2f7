// What a digest keeps of a rank's steps. Part of the record format.
//
// A step runs from the end of the step before, on the device's clock if there is one. Times are in
// seconds unless their names say otherwise.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "record/codec.h"
#include "record/event.h"

namespace stepwatch {

// One cache line, since a pass over a large job is bound by reading these.
struct StepSummary {
  int64_t ordinal = 0;  // counts steps, whatever numbers the job gives them
  int64_t number = 0;
  uint32_t pattern = 0;  // hashes which operations ran in groups of which size
  uint32_t messages = 0;
  uint8_t has_collectives = 0;
  uint8_t is_timed = 0;  // else its waits were not all seen, or a save distorts them
  uint8_t reserved[2] = {};
  float seconds = 0;
  // These four never overlap.
  float collective_wait = 0;
  float message_wait = 0;
  float gc = 0;
  float data = 0;

  float in_new_phases = 0;  // the user's phases that the step before did not have
  float queued = 0;         // see CpuDelays
  float throttled = 0;
  float exchanged_bytes = 0;  // sent with all_to_all

  float waiting() const { return collective_wait + message_wait; }
};
static_assert(sizeof(StepSummary) == 64);

// Sampling by hash keeps the same ones on all ranks, and cannot fall in with periodic work.
inline bool SurvivesThinning(uint64_t number, uint32_t thinning) {
  return static_cast<uint32_t>(std::countr_zero(Mix(number))) >= thinning;
}

// Over all steps, however the summaries are thinned. The parts of a step that was not timed are
// taken to be the usual ones.
struct StepTotals {
  struct Parts {
    double seconds = 0;
    double waiting = 0;
    double data = 0;
  };

  int64_t began_ns = 0;  // when the rank was first seen
  int64_t saved_ns = 0;  // when its latest blocking save ended
  double saving = 0;     // from the end of its first step to that of its latest
  int64_t timed_steps = 0;
  Parts sum;                     // without the saves
  Parts usual;                   // a moving average
  int64_t next_cpu_ordinal = 0;  // the first step whose CPU delays are not known yet
  STEPWATCH_FIELDS(began_ns, saved_ns, saving, timed_steps, sum, usual, next_cpu_ordinal)
};

// The ranks that it exchanges messages with.
struct Partners {
  std::vector<int32_t> latest;     // in the latest step with any
  std::vector<int32_t> recurring;  // in two such steps in a row
  STEPWATCH_FIELDS(latest, recurring)
};

// A part of the step: a phase, or the code between two recorded calls.
struct Stretch {
  uint32_t phase = 0;  // a label, or 0
  uint32_t from = 0;   // sites; a phase has only this one
  uint32_t to = 0;

  bool operator==(const Stretch&) const = default;
};

// Without the time spent waiting.
struct StretchTime {
  Stretch stretch;
  float recent = 0;  // in one step; a moving average
  double total = 0;
};
static_assert(sizeof(StretchTime) == 24);

// One collective, as one member saw it.
struct Timing {
  uint32_t seq = 0;
  uint32_t ordinal = 0;
  float bytes = 0;
  float seconds = 0;  // 0 if its finish was not seen exactly
  float exposed = 0;  // the part that held the step up
};

inline constexpr size_t kMostTimingLogs = 48;

// A sample of one group's collectives of one kind and size. All members keep the same ones.
struct TimingLog {
  uint32_t group = 0;
  Op op{};
  uint8_t size_class = 0;
  int64_t count = 0;
  int64_t first_step = 0;  // in counts of timed steps
  int64_t last_step = 0;
  uint32_t thinning = 0;
  std::vector<Timing> timings;
  STEPWATCH_FIELDS(group, op, size_class, count, first_step, last_step, thinning, timings)
};

}  // namespace stepwatch
