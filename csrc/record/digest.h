// A digest: all that the analysis knows of one rank, as bounded plain data. Each file of a record
// starts with one for every rank, so it is part of the record format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "record/codec.h"
#include "record/event.h"
#include "record/losses.h"
#include "record/notes.h"
#include "record/orders.h"
#include "record/steps.h"

namespace stepwatch {

// The monitor that watches a rank, and what the scheduler calls its surroundings.
struct Origin {
  std::string launch;  // equal on all nodes of one attempt
  std::string node;    // unique within it
  std::string job;     // empty if unknown, as is the next
  std::string pod;
  double began_at = 0;  // Unix seconds, on this node's clock
  STEPWATCH_FIELDS(launch, node, job, pod, began_at)
};

struct Identity {
  int32_t rank = 0;
  int32_t world_size = 1;
  int32_t pid = 0;
  std::string host;
  std::vector<std::string> framework_paths;  // frames under these are not the user's code
  Origin origin;
  STEPWATCH_FIELDS(rank, world_size, pid, host, framework_paths, origin)

  bool is_possible() const { return rank >= 0 && rank < world_size && world_size <= kMaxWorldSize; }
};

// A host operation is reached as soon as it is enqueued.
enum class OpState : uint8_t { kEnqueued, kReached, kFinished, kFailed, kUnknown };
enum class WaitState : uint8_t { kNotSeen, kWaiting, kOver };

struct Operation {
  int64_t step = 0;
  int64_t bytes = 0;
  int64_t enqueued_ns = 0;
  int64_t reached_ns = 0;
  int64_t finished_ns = 0;
  uint32_t id = 0;
  uint32_t seq = 0;  // collectives count per group; messages per peer and direction
  uint32_t site = 0;
  int32_t peer = kNoPeer;  // a global rank
  int32_t tag = 0;
  Op op{};
  uint8_t dtype = 0;
  uint8_t flags = 0;
  OpState state{};
  WaitState wait{};
  uint8_t reserved = 0;
  // Hashes of the group's collectives up to this one; see analysis/histories.h.
  uint16_t kinds_hash = 0;
  uint32_t sizes_hash = 0;  // 0 if they are unknown

  // The size that all members must agree on.
  int64_t agreed_bytes() const { return op == Op::kAllToAll || op == Op::kOther ? 0 : bytes; }
  // Its caller may be doing something else, and we might not learn even of its finish.
  bool merely_posted() const {
    const bool is_silent = (flags & kFinishIsBound) != 0 || IsPointToPoint(op);
    return open() && is_silent && (flags & kAsync) != 0 && wait != WaitState::kWaiting;
  }
  bool open() const { return state == OpState::kEnqueued || state == OpState::kReached; }
};
static_assert(sizeof(Operation) == 72);

struct GroupState {
  Group group;
  uint32_t next_seq = 0;
  bool has_unseen_work = false;       // captured or untracked operations
  bool missed_events = false;         // events were lost since its last operation
  std::vector<Operation> operations;  // the open ones and the latest others, oldest first
  uint16_t kinds_hash = 0;            // those of its latest collective
  uint32_t sizes_hash = 0;
  STEPWATCH_FIELDS(group, next_seq, has_unseen_work, missed_events, operations, kinds_hash,
                   sizes_hash)
};

// A place in a step's sequence of operations. All zero stands for the end of the step.
struct Call {
  uint32_t group = 0;
  uint32_t site = 0;
  int32_t peer = 0;
  Op op{};
  uint8_t reserved[3] = {};

  bool operator==(const Call&) const = default;
};

// The first point where a step did what none of the rank's recent steps had done.
struct Departure {
  int64_t step = 0;
  Call expected;
  Call actual;
  uint64_t skipped = 0;  // 1 if `actual` usually comes later in the step
};

struct OpenPhase {
  int64_t began_ns = 0;
  int64_t timeout_ns = 0;
  uint32_t label = 0;
  uint32_t site = 0;
  PhaseKind kind{};
  uint32_t flags = 0;  // kBackground

  bool is_blocking(PhaseKind wanted) const { return kind == wanted && flags == 0; }
};

// The time that saves took from training. A save counts once a step has followed it.
struct SaveStalls {
  int64_t count = 0;  // of steps that a save held up
  int64_t total_ns = 0;
  int64_t longest_ns = 0;
  uint32_t site = 0;          // of the longest
  int64_t first_step_ns = 0;  // when it ended
  int64_t training_ns = 0;    // from then to the end of the latest step
  int64_t pending_ns = 0;     // in the step in progress
  uint32_t pending_site = 0;  // of the save that took most of that
  STEPWATCH_FIELDS(count, total_ns, longest_ns, site, first_step_ns, training_ns, pending_ns,
                   pending_site)
};

struct Digest {
  Identity identity;
  std::string role;
  std::string device;
  std::vector<Site> sites;  // ids count from 1, here and in the next two
  std::vector<Label> labels;
  std::vector<GroupState> groups;

  uint64_t next_event = 0;
  uint64_t lost_events = 0;
  int64_t steps = 0;
  int64_t step_number = 0;  // of the step in progress on the host
  int64_t steps_ahead = 0;  // ended on the host and not yet on the device
  int64_t operations = 0;
  uint32_t last_site = 0;
  uint32_t generation = 0;

  Tick tick;
  int64_t progress_ns = 0;
  int64_t longest_pause_ns = 0;
  int64_t failed_ns = 0;  // of the first failed operation that the rank has not got over
  int64_t left_ns = 0;

  std::vector<OpenPhase> phases;
  std::vector<StepSummary> summaries;
  uint32_t thinning = 0;  // one in 2^thinning of the older steps is kept
  std::vector<Departure> departures;
  std::vector<int32_t> partners;  // ranks that it exchanges messages with

  std::optional<Raised> raised;     // what ended the script
  std::optional<Raised> unwinding;  // what will have, if the rank goes on to end badly
  std::optional<Crash> crash;
  int32_t fatal_signal = 0;
  std::optional<Teardown> teardown;
  std::optional<Exit> exit;
  std::optional<Sample> sample;

  Checkpoints checkpoints;
  SaveStalls save_stalls;

  bool failed_on_device = false;
  int64_t recovering_ns = 0;  // of the first progress after that failure

  Losses losses;
  Orders orders;
  Workload workload;
  std::string device_model;
  std::optional<CpuDelays> cpu_delays;  // those that the summaries account for
  StepTotals totals;
  std::vector<StretchTime> stretches;
  std::vector<TimingLog> timing_logs;
  Partners step_partners;
  Stop stop;

  STEPWATCH_FIELDS(identity, role, device, sites, labels, groups, next_event, lost_events, steps,
                   step_number, steps_ahead, operations, last_site, generation, tick, progress_ns,
                   longest_pause_ns, failed_ns, left_ns, phases, summaries, thinning, departures,
                   partners, raised, unwinding, crash, fatal_signal, teardown, exit, sample,
                   checkpoints, save_stalls, failed_on_device, recovering_ns, losses, orders,
                   workload, device_model, cpu_delays, totals, stretches, timing_logs,
                   step_partners, stop)
};

// The entry with this id in `sites`, `labels` or `groups`, or null.
template <class Table>
auto* ById(Table& table, uint32_t id) {
  return id >= 1 && id <= table.size() ? &table[id - 1] : nullptr;
}

}  // namespace stepwatch
