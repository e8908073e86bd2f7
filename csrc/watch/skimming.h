// What a record file tells without a replay. These throw for no file: the replay names problems.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <vector>

#include "record/chunks.h"

namespace stepwatch {

inline constexpr uintmax_t kLargestFileBytes = 1 << 30;

struct FileLabel {
  Identity identity;        // of its first digest
  int64_t written_ns = 0;   // of the same: it orders a node's files, and is equal in copies of one
  std::set<int32_t> ranks;  // those that turn up near its start
};

inline bool IsOf(int32_t rank, const Digest& digest) {
  return digest.identity.rank == rank && digest.identity.is_possible();
}

// Nothing if the file has no digest that can be read.
std::optional<FileLabel> ReadLabel(const std::filesystem::path& path);
// Empty unless the file ends with a whole snapshot, which stands for all before it.
std::vector<Chunk> ReadClosingSnapshot(const std::filesystem::path& path);
// Tells the better of two copies.
size_t CountIntactBytes(const std::filesystem::path& path);

}  // namespace stepwatch
