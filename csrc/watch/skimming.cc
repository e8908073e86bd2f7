#include "watch/skimming.h"

#include <algorithm>
#include <cmath>

#include "record/file.h"

namespace stepwatch {
namespace {

constexpr size_t kFirstLookBytes = 32 << 10;
constexpr size_t kLookGrowth = 4;

// 0 for a file that the replay would refuse.
size_t SizeToSkim(const std::filesystem::path& path) {
  const uintmax_t size = std::filesystem::file_size(path);
  return size <= kLargestFileBytes ? size : 0;
}

// Follows chunks, and keeps the snapshot that they end with. One runs from Limits to Contacts,
// and copies may follow.
struct TrailingSnapshot {
  void Add(Chunk&& chunk, bool after_damage) {
    const bool begins = std::holds_alternative<Limits>(chunk.body);
    const bool is_news =
        std::holds_alternative<EventRun>(chunk.body) || std::holds_alternative<Note>(chunk.body);
    has_seen_news |= is_news;
    if (begins || is_news || after_damage) {
      chunks.clear();
      is_whole = false;
    }
    if (!begins && chunks.empty()) return;
    is_whole |= std::holds_alternative<Contacts>(chunk.body);
    chunks.push_back(std::move(chunk));
  }

  std::vector<Chunk> chunks;
  bool is_whole = false;
  bool has_seen_news = false;  // so the snapshot cannot have begun further back
};

}  // namespace

std::optional<FileLabel> ReadLabel(const std::filesystem::path& path) try {
  const size_t size = SizeToSkim(path);
  std::optional<FileLabel> label;
  for (size_t look = kFirstLookBytes;; look *= kLookGrowth) {
    ParseChunks(ReadPart(path, 0, std::min(look, size)), [&](Chunk&& chunk, bool) {
      const Digest* digest = std::get_if<Digest>(&chunk.body);
      if (digest == nullptr || !IsOf(chunk.rank, *digest)) return;
      if (!std::isfinite(digest->identity.origin.began_at)) return;
      if (!label) label = FileLabel{digest->identity, digest->tick.now_ns};
      label->ranks.insert(chunk.rank);
    });
    if (label || look >= size) return label;
  }
} catch (const std::runtime_error&) {
  return std::nullopt;
}

std::vector<Chunk> ReadClosingSnapshot(const std::filesystem::path& path) try {
  const size_t size = SizeToSkim(path);
  ParseChunks(ReadPart(path, 0, FileHeader().size()), {});  // refuses a newer format
  for (size_t look = kFirstLookBytes;; look *= kLookGrowth) {
    const size_t length = std::min(look, size);
    TrailingSnapshot snapshot;
    const Damage damage = ParseChunks(
        ReadPart(path, size - length, length),
        [&](Chunk&& chunk, bool after_damage) { snapshot.Add(std::move(chunk), after_damage); });
    if (snapshot.is_whole && !damage.cut_short) return std::move(snapshot.chunks);
    if (snapshot.has_seen_news || length == size) return {};
  }
} catch (const std::runtime_error&) {
  return {};
}

size_t CountIntactBytes(const std::filesystem::path& path) try {
  const std::string bytes = ReadFile(path, kLargestFileBytes);
  return bytes.size() - ParseChunks(bytes, [](Chunk&&, bool) {}).corrupt_bytes;
} catch (const std::runtime_error&) {
  return 0;
}

}  // namespace stepwatch
