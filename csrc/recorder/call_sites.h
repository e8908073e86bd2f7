// Gives each place in the user's code a small id, and writes its text to the ring once.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "record/ring.h"

namespace stepwatch {

class CallSites {
 public:
  CallSites(RingWriter& ring, std::vector<std::string> framework_paths);

  // The calling thread's site, or 0. Lock-free once that stack has been seen.
  uint32_t Current();

 private:
  static constexpr size_t kCacheSlots = 1 << 14;
  static constexpr size_t kMaxProbes = 16;

  struct CacheSlot {
    std::atomic<uint64_t> hash;
    uint32_t site;
  };

  uint32_t Resolve();

  RingWriter& ring_;
  const std::vector<std::string> framework_paths_;
  std::array<CacheSlot, kCacheSlots> cache_{};
  std::mutex mutex_;
  // One line has several hashes, as the interpreter specialises it; it must keep one id.
  absl::flat_hash_map<std::string, uint32_t> ids_by_text_;
};

}  // namespace stepwatch
