// What monitors send each other: the parts of their ranks' digests that have changed.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "analysis/job.h"
#include "record/contacts.h"
#include "record/digest.h"

namespace stepwatch {

struct RankNews {
  int32_t rank = 0;
  uint64_t fields = 0;  // a bit for each field of Digest that is in `bytes`
  std::string bytes;
  STEPWATCH_FIELDS(rank, fields, bytes)
};

// How far a node has got, apart from its ranks' digests.
struct NodeState {
  int64_t orders_done = 0;
  Launchers launcher = Launchers::kWatching;
  bool has_unrecorded_rank = false;
  bool has_left = false;  // all its ranks have finished, so it may vanish with no harm done
  bool is_last = false;
  STEPWATCH_FIELDS(orders_done, launcher, has_unrecorded_rank, has_left, is_last)
};

struct Bulletin {
  NodeName from;
  uint64_t serial = 0;
  NodeState state;
  std::vector<RankNews> ranks;
  STEPWATCH_FIELDS(from, serial, state, ranks)
};

enum class Detail {
  kNone,   // that the node is there
  kPulse,  // each rank's clock and latest progress
  kAll,
};

// Remembers what it has sent, so the reader must get every bulletin, in order.
class BulletinWriter {
 public:
  // A node's ranks, of which there is at least one.
  std::string Write(std::span<const Digest* const> ranks, Detail detail, const NodeState& state);
  // After one may have been lost.
  void StartOver() { sent_.clear(); }
  // Whether the last one with all detail left nothing out.
  bool is_complete() const { return is_complete_; }

 private:
  struct Sent {
    std::vector<std::string> fields;
    int64_t next_ordinal = 0;
    std::map<std::tuple<uint32_t, Op, uint8_t>, uint32_t> next_seqs;
  };

  static RankNews Changes(const Digest& digest, Detail detail, Sent& sent);
  static std::vector<StepSummary> NewSteps(const Digest& digest, Sent& sent);
  static std::vector<TimingLog> NewTimings(const Digest& digest, Sent& sent);

  std::map<int32_t, Sent> sent_;
  uint64_t serial_ = 0;
  NodeState completed_;
  bool is_complete_ = true;
};

// Brings a copy up to date. In a large job it keeps fewer steps than the original does. Throws
// MalformedBytes.
void ApplyNews(const RankNews& news, Digest& copy);

}  // namespace stepwatch
