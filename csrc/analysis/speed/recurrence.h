// Tells work that comes back on a schedule from pauses that strike at random.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace stepwatch {

inline constexpr size_t kFewestEpisodes = 3;

struct Recurrence {
  size_t episodes = 0;  // steps in a row are one
  std::optional<int64_t> period;
};

// `ordinals` rise. They may be a sample.
Recurrence RecurrenceOf(std::span<const int64_t> ordinals);

// Those of `ordinals` that are on none of a few fixed schedules. `all` has every step that was
// seen.
std::vector<int64_t> OffSchedule(std::vector<int64_t> ordinals, std::span<const int64_t> all);

}  // namespace stepwatch
