// What a digest holds about the order of a rank's collectives; see analysis/orders.h.
#pragma once

#include <cstdint>
#include <vector>

#include "record/codec.h"

namespace stepwatch {

// From the high bits down: the site (32), the root plus one (24) and the operation (8).
using PackedCall = uint64_t;

// Sequence numbers, which are the same on all members of a group. `end` is not included.
struct SeqRange {
  uint32_t begin = 0;
  uint32_t end = 0;
};

// Calls of the rank's habit ran out of their places. This is the first of them.
struct Reordering {
  uint32_t group = 0;
  SeqRange seqs;
  int64_t step = 0;
  PackedCall expected = 0;
  PackedCall actual = 0;
  bool skipped = false;  // `expected` was left out, and not merely put off
  STEPWATCH_FIELDS(group, seqs, step, expected, actual, skipped)
};

struct GroupOrder {
  std::vector<PackedCall> habit;
  int32_t trust = 0;  // rises with each step that keeps the habit

  std::vector<PackedCall> calls;  // of the step in progress
  SeqRange seqs;                  // from the end of the step before, to the latest of them
  bool has_gap = false;

  // The step before, if it fell short of the habit. Only the next shows whether it left a call
  // out, or was merely marked early.
  std::vector<PackedCall> short_calls;
  int64_t short_step = 0;

  std::vector<SeqRange> unsteady;  // where the rank kept no settled habit, oldest first
  STEPWATCH_FIELDS(habit, trust, calls, seqs, has_gap, short_calls, short_step, unsteady)
};

struct Orders {
  std::vector<GroupOrder> groups;  // by the group's id
  std::vector<Reordering> reorderings;
  STEPWATCH_FIELDS(groups, reorderings)
};

}  // namespace stepwatch
