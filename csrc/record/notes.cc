#include "record/notes.h"

#include <algorithm>

namespace stepwatch {

Members Members::Of(std::span<const int32_t> ranks) {
  Members members;
  for (const int32_t rank : ranks) {
    if (!members.runs.empty()) {
      Run& run = members.runs.back();
      if (run.count == 1) run.stride = rank - run.first;
      if (rank == run.first + run.count * run.stride) {
        ++run.count;
        continue;
      }
    }
    members.runs.push_back({.first = rank, .count = 1, .stride = 1});
  }
  return members;
}

int64_t Members::size() const {
  int64_t size = 0;
  for (const Run& run : runs) size += std::max(run.count, 0);
  return size;
}

int32_t Members::At(int64_t group_rank) const {
  for (const Run& run : runs) {
    if (group_rank < 0) break;
    if (group_rank < run.count) return static_cast<int32_t>(run.first + group_rank * run.stride);
    group_rank -= run.count;
  }
  return -1;
}

std::vector<int32_t> Members::List() const {
  std::vector<int32_t> ranks;
  if (size() > kMaxWorldSize) return ranks;
  for (const Run& run : runs) {
    for (int64_t i = 0; i < run.count; ++i) {
      ranks.push_back(static_cast<int32_t>(run.first + i * run.stride));
    }
  }
  return ranks;
}

}  // namespace stepwatch
