// The ranks behind the simulated monitors of many_nodes.py, which loads this with ctypes.
//
// Rank 0 is the real judge's, and idle. The others train in groups of their own, eight to a node.

#include <memory>
#include <random>

#include "simulated_job.h"
#include "watch/bulletins.h"

namespace stepwatch {
namespace {

constexpr int32_t kRanksANode = 8;
constexpr int kTensorCollectives = 4;
constexpr uint32_t kTensorGroup = 2;
constexpr uint32_t kDataGroup = 3;

class SimulatedNode {
 public:
  SimulatedNode(int32_t index, int32_t nodes) : first_(1 + index * kRanksANode), random_(index) {
    for (int32_t place = 0; place < kRanksANode; ++place) {
      SimulatedRank& rank = ranks_.emplace_back(first_ + place, 1 + nodes * kRanksANode, 1 + index);
      rank.Add(Group{kTensorGroup, Mix(first_), 1, false, "tp", {{{first_, kRanksANode, 1}}}});
      rank.Add(Group{kDataGroup, Mix(~place), 1, false, "dp", {{{1 + place, nodes, kRanksANode}}}});
    }
  }

  // One second.
  void Step() {
    for (SimulatedRank& rank : ranks_) {
      const auto waited_ns = static_cast<int64_t>(random_() % (20 * kMillisecond));
      rank.now_ns += kSecond - waited_ns;
      for (int line = 1; line <= kTensorCollectives; ++line) {
        rank.Run({.group = kTensorGroup, .line = line});
      }
      rank.Run({.group = kDataGroup}, waited_ns);
      rank.EndStep();
    }
  }

  void HangOn(int32_t culprit) {
    const bool is_here = culprit >= first_ && culprit < first_ + kRanksANode;
    for (int32_t number = first_; SimulatedRank & rank : ranks_) {
      for (int line = 1; !is_here && line <= kTensorCollectives; ++line) {
        rank.Run({.group = kTensorGroup, .line = line});
      }
      if (number++ != culprit) rank.Enter({.group = is_here ? kTensorGroup : kDataGroup});
    }
  }

  void Pass(double seconds) {
    for (SimulatedRank& rank : ranks_) rank.now_ns += Nanoseconds(seconds);
  }

  const std::string& Write(Detail detail, int64_t orders_done) {
    std::vector<const Digest*> digests;
    for (SimulatedRank& rank : ranks_) digests.push_back(&rank.Observe());
    return bulletin_ = writer_.Write(digests, detail, {orders_done});
  }

 private:
  int32_t first_;
  std::minstd_rand random_;
  std::deque<SimulatedRank> ranks_;
  BulletinWriter writer_;
  std::string bulletin_;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {
void* MakeNode(int32_t index, int32_t nodes) { return new SimulatedNode(index, nodes); }
void Step(void* node) { static_cast<SimulatedNode*>(node)->Step(); }
void HangOn(void* node, int32_t culprit) { static_cast<SimulatedNode*>(node)->HangOn(culprit); }
void Pass(void* node, double seconds) { static_cast<SimulatedNode*>(node)->Pass(seconds); }
const char* Write(void* node, int detail, int32_t orders_done, size_t* size) {
  const std::string& bytes =
      static_cast<SimulatedNode*>(node)->Write(static_cast<Detail>(detail), orders_done);
  *size = bytes.size();
  return bytes.data();
}
}
#pragma GCC visibility pop

}  // namespace stepwatch
