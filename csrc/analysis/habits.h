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
  using Pattern = std::vector<Call>;

  std::deque<Pattern> known_;  // most recent first; each ends with Call{}
  Pattern current_;
  uint32_t still_matching_ = 0;  // a bit for each known pattern
  bool step_is_partial_ = false;
};

}  // namespace stepwatch
