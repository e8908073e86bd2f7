// Finds a rank whose collectives pair up with the wrong ones, though nothing hangs.
//
// Lines cannot be compared between ranks, since each may call from its own. So each rank is
// compared with its own habit in each group, and ranks only by sequence number. A rank is named if
// calls of its habit changed places while every other member kept to its own. A call from a new
// line in the place of a usual one moves nothing, and is legal.
#pragma once

#include <optional>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// The first stage.
void ExtendOrder(Digest& digest, uint32_t group, const Operation& operation);
void EndOrderOfStep(Digest& digest);

// The second stage: the earliest such change.
std::optional<Finding> FindSilentReordering(const Job& job);

}  // namespace stepwatch
