// What one monitor knows of the others, from their bulletins. It reads no clock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/finding.h"
#include "record/chunks.h"
#include "watch/bulletins.h"

namespace stepwatch {

// How often a monitor reports, so that the judge's load stops growing with the job.
struct Cadence {
  int64_t pulse_ns;
  int64_t digests_ns;

  static Cadence Of(int32_t world_size, size_t ranks_on_node);
  int64_t late_ns() const { return std::max(3 * pulse_ns, 3 * kSecond / 2); }
  int64_t absent_ns() const { return std::max(5 * pulse_ns, 5 * kSecond); }
};

class OtherNodes {
 public:
  // One that it has had already shows only that its node is still there. Throws MalformedBytes.
  void Receive(std::string_view bytes, int32_t world_size, size_t own_ranks, int64_t now_ns);
  // All that has arrived has been received. Time passes only here, so that no node seems silent
  // because this monitor was busy. `steps` are those that its own ranks have truly finished.
  void Listen(int64_t now_ns, int64_t steps);
  // The only other node that a follower hears is the judge.
  void NoteRefusal();

  bool empty() const { return nodes_.empty(); }
  size_t size() const { return nodes_.size(); }
  size_t CountRanks() const;
  int64_t latest_arrival_ns() const { return latest_arrival_ns_; }

  // Adds the copies and the launchers' states. Returns whether some rank cannot record.
  bool AddTo(Job& job) const;
  // Once the witness is closing, it can wait no longer to be sure of a refusal.
  Contacts Testify(bool is_closing) const;
  size_t CountUnheard() const;
  std::vector<Chunk> Copies(bool only_of_the_unheard, size_t most) const;

  // These three pass over the nodes that have said their last, or are unheard.
  bool AreUpToDate() const;
  bool HaveDone(int64_t order) const;
  bool AreGone() const;

 private:
  struct Peer {
    NodeName name;
    NodeState state;
    Cadence cadence{};
    uint64_t serial = 0;
    int64_t heard_ns = 0;
    bool refused = false;
    bool is_unheard = false;
    std::optional<int64_t> steps_when_late;
    bool went_on = false;
    std::map<int32_t, Digest> copies;
    Ranks presumed_gone;

    bool is_gone() const { return state.is_last || is_unheard; }
    void PresumeExits();
    void RetractExits();
  };

  std::map<std::string, Peer> nodes_;
  int64_t now_ns_ = 0;

  int64_t latest_arrival_ns_ = 0;
};

}  // namespace stepwatch
