// Follows the waits of a silent or failing job to their roots.
#pragma once

#include <vector>

#include "analysis/fates.h"
#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

struct Hangs {
  std::vector<Finding> findings;  // root cause first, deaths included
  bool deadlocked = false;        // provably, and no survivor is saving
  bool stranded = false;   // a survivor is blocked on a rank that has exited, and none is saving
  bool timed_out = false;  // torch has given up on an operation
};

Hangs FindHangs(const Job& job, const Silence& silence, std::vector<Fate> fates);

}  // namespace stepwatch
