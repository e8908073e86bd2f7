// Learns which operations a rank's steps run, and notices a step that goes another way.
// When ranks disagree and no majority settles it, the one that broke its habit is to blame.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "record/digest.h"

namespace stepwatch {

class Habits {
 public:
  // Each reports a step's first departure only. Its `step` is left for the caller to fill in.
  std::optional<Departure> Observe(const Call& call);
  std::optional<Departure> EndStep();

  // The step in progress was not seen whole.
  void SkipStep() { step_is_partial_ = true; }

 private:
  struct Pattern {
    std::vector<Call> calls;  // ends with Call{}
    int64_t last_step = 0;
    int64_t gap = 0;  // since the time before
    bool is_periodic = false;
  };

  std::deque<Pattern> known_;  // most recent first
  std::vector<Call> current_;
  int64_t steps_ = 0;
  uint32_t still_matching_ = 0;  // a bit for each known pattern
  uint32_t expected_ = 0;        // the periodic ones that are due, or else all
  bool step_is_partial_ = false;
};

}  // namespace stepwatch
