#include "recorder/call_sites.h"

#include <algorithm>
#include <cstring>

#include "recorder/python_frames.h"

namespace stepwatch {
namespace {

constexpr size_t kFramesKept = 8;

// CPython's own encoder needs the GIL.
std::string ToUtf8(StepwatchText text) {
  std::string bytes;
  for (size_t i = 0; i < text.length; ++i) {
    uint32_t point = 0;
    std::memcpy(&point, static_cast<const char*>(text.characters) + i * text.width, text.width);
    const int trailing = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    const uint32_t lead = trailing == 0 ? 0 : 0xff80 >> trailing;
    bytes += static_cast<char>(lead | point >> (6 * trailing));
    for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
      bytes += static_cast<char>(0x80 | ((point >> shift) & 0x3f));
    }
  }
  return bytes;
}

}  // namespace

CallSites::CallSites(RingWriter& ring, std::vector<std::string> framework_paths)
    : ring_(ring), framework_paths_(std::move(framework_paths)) {}

uint32_t CallSites::Current() {
  const uint64_t hash = stepwatch_hash_frames();
  if (hash == 0) return 0;
  for (size_t probe = 0; probe < kMaxProbes; ++probe) {
    CacheSlot& slot = cache_[((hash >> 40) + probe) % kCacheSlots];
    const uint64_t held = slot.hash.load(std::memory_order_acquire);
    if (held == hash) return slot.site;
    if (held != 0) continue;
    const std::lock_guard lock(mutex_);
    const uint32_t site = Resolve();
    if (slot.hash.load(std::memory_order_relaxed) == 0) {
      slot.site = site;
      slot.hash.store(hash, std::memory_order_release);
    }
    return site;
  }
  return 0;
}

uint32_t CallSites::Resolve() {
  struct Walk {
    const std::vector<std::string>& skipped;
    Stack stack;
  } walk{framework_paths_, {}};
  stepwatch_visit_frames(
      [](void* context, StepwatchText file, StepwatchText function, int line) -> int {
        Walk& walk = *static_cast<Walk*>(context);
        std::string path = ToUtf8(file);
        const auto holds = [&](const std::string& prefix) { return path.starts_with(prefix); };
        if (std::ranges::none_of(walk.skipped, holds)) {
          walk.stack.push_back({std::move(path), ToUtf8(function), line});
        }
        return walk.stack.size() < kFramesKept;
      },
      &walk);
  if (walk.stack.empty()) return 0;

  std::string text;
  Encoder(text).Put(walk.stack);
  if (const auto known = ids_by_text_.find(text); known != ids_by_text_.end()) return known->second;
  const auto id = static_cast<uint32_t>(ids_by_text_.size() + 1);
  if (!ring_.Add(Site{id, std::move(walk.stack)})) return 0;
  return ids_by_text_[text] = id;
}

}  // namespace stepwatch
