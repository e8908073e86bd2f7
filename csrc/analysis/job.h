// The input of the second stage, and what it says about time and progress.
#pragma once

#include <cstdint>
#include <vector>

#include "analysis/finding.h"
#include "record/chunks.h"
#include "record/digest.h"

namespace stepwatch {

// What launchers have done about a failed worker.
enum class Launchers : uint8_t { kWatching, kGivenUp, kRestarting };

struct Job {
  std::vector<const Digest*> by_rank;  // null where there is no record
  Limits limits;
  bool has_other_nodes = false;                // ranks without a record may simply run elsewhere
  bool has_copies = false;                     // some digests lag behind, or hold fewer steps
  Launchers launchers = Launchers::kWatching;  // the furthest that any has gone
  std::vector<Contacts> contacts;
  Ranks unheard;  // their digests hold, but their clocks have stopped

  const Digest* Find(int64_t rank) const {
    return rank >= 0 && rank < std::ssize(by_rank) ? by_rank[rank] : nullptr;
  }
  // The digests whose silence still grows.
  std::vector<const Digest*> Observed() const;
  int32_t size() const { return static_cast<int32_t>(by_rank.size()); }
};

// Each rank's quiet time is measured on its own host's clock.
struct Silence {
  int64_t quiet_ns = 0;  // since any rank made progress
  int64_t limit_ns = 0;
  int64_t timeout_ns = 0;  // --hang-timeout or --startup-timeout, whichever applies
  bool started = false;    // a step has finished
  bool excused = false;    // an open phase allows this much time, or the job is on its way out
  bool expired = false;    // past --hang-timeout or --startup-timeout

  bool past_limit() const { return quiet_ns >= limit_ns; }
};

Silence MeasureSilence(const Job& job);

// It still runs, and nothing has begun to stop it.
inline bool IsSurvivor(const Digest& rank) { return !rank.exit && !rank.teardown; }

// The last moment that says something about the rank's own behaviour.
int64_t ObservedNs(const Digest& rank);
int64_t QuietNs(const Digest& rank);

// The sample, unless the rank has moved on since.
const Sample* CurrentSample(const Digest& rank);
bool IsFrozen(const Digest& rank);
bool HasStalePoller(const Digest& rank);
// Whether the host has enqueued something that the device has not got to.
bool DeviceIsBehind(const Digest& rank);
const OpenPhase* FindPhase(const Digest& rank, PhaseKind kind);
// Whether the thread that runs the steps is in such a phase.
bool IsBlockedIn(const Digest& rank, PhaseKind kind);

}  // namespace stepwatch
