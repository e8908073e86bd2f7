// The figures that a verdict gives besides its findings. docs/report.md explains them to users.
// Times are in seconds.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "record/event.h"
#include "record/notes.h"

namespace stepwatch {

// Means over ranks and steps. The five after `seconds` add up to it.
struct StepParts {
  double seconds = 0;
  double compute = 0;
  double data = 0;
  double gc = 0;
  double communication = 0;
  double waiting = 0;
  double queued = 0;  // see CpuDelays
  double throttled = 0;
};

struct Spike {
  int64_t step = 0;
  double seconds = 0;
  double usual_seconds = 0;
};

struct PlaceTime {
  double seconds = 0;  // in one step
  Stack stack;
};
// By the words for each place, which are the same on all ranks and in all runs.
using PlaceTimes = std::map<std::string, PlaceTime>;

struct Profile {
  int64_t first_step = 0;
  int64_t last_step = 0;
  StepParts step;
  double error = 0;           // the standard error of `step.seconds`, as a share of it
  std::vector<Spike> spikes;  // the longest first
  PlaceTimes places;          // of a typical rank
};

// One group's collectives of one kind and size, without the wait for late ranks.
struct Transfer {
  struct Durations {
    int64_t samples = 0;
    double p50 = 0;
    double p90 = 0;
    double p99 = 0;
    double late = 0;                            // what a member waited for the others, on average
    std::optional<double> algorithm_bandwidth;  // in bytes a second, as nccl-tests defines them
    std::optional<double> bus_bandwidth;
    std::optional<double> change;  // the latest third against the first: 0.1 takes 10% longer
  };

  std::string group;
  Members members;
  Op op{};
  uint8_t size_class = 0;
  double bytes = 0;
  int64_t count = 0;
  double exposed = 0;                  // in one step of one member
  std::optional<Durations> durations;  // nothing if no finish was seen exactly
};

// The nine after `wall` add up to it.
struct TimeBudget {
  double wall = 0;
  double startup = 0;
  double compute = 0;
  double data = 0;
  double communication = 0;
  double waiting = 0;
  double checkpoints = 0;
  double hangs = 0;
  double lost_work = 0;
  double shutdown = 0;
};

struct Change {
  std::string what;
  double baseline = 0;
  double now = 0;
};

}  // namespace stepwatch
