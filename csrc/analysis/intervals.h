// A set of moments, so that what overlaps is counted once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace stepwatch {

struct Interval {
  int64_t begin_ns = 0;
  int64_t end_ns = 0;

  int64_t length_ns() const { return std::max<int64_t>(end_ns - begin_ns, 0); }
  Interval Within(Interval other) const {
    return {std::max(begin_ns, other.begin_ns), std::min(end_ns, other.end_ns)};
  }
};

class Intervals {
 public:
  void Add(std::span<const Interval> more) {
    if (more.empty()) return;
    std::vector<Interval> all = std::move(parts_);
    all.insert(all.end(), more.begin(), more.end());
    std::ranges::sort(all, {}, &Interval::begin_ns);
    parts_.clear();
    for (const Interval& next : all) {
      if (next.length_ns() == 0) continue;
      if (parts_.empty() || next.begin_ns > parts_.back().end_ns) parts_.push_back(next);
      parts_.back().end_ns = std::max(parts_.back().end_ns, next.end_ns);
    }
  }

  // The parts that reach into `span`, uncut.
  std::span<const Interval> Touching(Interval span) const {
    const auto first = std::ranges::upper_bound(parts_, span.begin_ns, {}, &Interval::end_ns);
    auto last = first;
    while (last != parts_.end() && last->begin_ns < span.end_ns) ++last;
    return {first, last};
  }

  int64_t LengthWithin(Interval span) const {
    int64_t total_ns = 0;
    for (const Interval& part : Touching(span)) total_ns += part.Within(span).length_ns();
    return total_ns;
  }

  bool empty() const { return parts_.empty(); }

 private:
  std::vector<Interval> parts_;  // in order, and apart
};

// Bounds memory in a job that marks no steps. False if it had to drop some.
template <class T>
bool KeepForStep(std::vector<T>& items, const T& item) {
  constexpr size_t kMost = 1 << 16;
  const bool has_room = items.size() < kMost;
  if (!has_room) items.erase(items.begin(), items.begin() + kMost / 2);
  items.push_back(item);
  return has_room;
}

}  // namespace stepwatch
