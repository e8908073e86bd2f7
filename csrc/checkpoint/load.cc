#include "checkpoint/load.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/arena.h"
#include "checkpoint/checksum.h"
#include "checkpoint/dcp_format.h"
#include "checkpoint/files.h"
#include "checkpoint/folders.h"
#include "checkpoint/merge.h"
#include "checkpoint/threads.h"

namespace stepwatch::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestReadBytes = 2 * kBlockBytes + 2 * kPageBytes;
constexpr int kFewestReaders = 6;  // they mostly wait for the storage
// Each request to an object store costs tens of milliseconds.
constexpr int64_t kLargestRemoteReadBytes = 16 * kBlockBytes + 2 * kPageBytes;

struct Block {
  const Entry* entry;
  const Shard* shard;
  const Runs* runs;
  int64_t index;

  int64_t begin() const { return index * kBlockBytes; }
  int64_t end() const { return std::min(begin() + kBlockBytes, shard->bytes); }
  int64_t padding() const { return end() == shard->bytes ? shard->padding : 0; }
  int64_t first_page() const { return (shard->offset + begin()) / kPageBytes * kPageBytes; }
  int64_t end_of_pages() const { return RoundUp(shard->offset + end() + padding(), kPageBytes); }
};

void AddBlocks(const Entry& entry, const Shard& shard, const Runs& runs, std::vector<Block>& all) {
  // The framing goes with the last element, so that a whole load checks every byte of the file.
  const bool takes_last = runs.end() == Volume(shard.box.sizes) * entry.element_bytes;
  const int64_t end = takes_last ? shard.bytes : shard.header_bytes + runs.end();
  for (int64_t index = (shard.header_bytes + runs.begin()) / kBlockBytes; index * kBlockBytes < end;
       ++index) {
    all.push_back({&entry, &shard, &runs, index});
  }
}

// Neighbours in a file are read as one.
std::vector<std::span<const Block>> GroupIntoReads(std::vector<Block>& blocks, int64_t most_bytes) {
  std::ranges::sort(blocks, {}, [](const Block& block) {
    return std::pair(block.shard->rank, block.shard->offset + block.begin());
  });
  std::vector<std::span<const Block>> reads;
  for (const Block& block : blocks) {
    const bool joins = !reads.empty() && reads.back()[0].shard->rank == block.shard->rank &&
                       block.first_page() <= reads.back().back().end_of_pages() &&
                       block.end_of_pages() >= reads.back().back().end_of_pages() &&
                       block.end_of_pages() - reads.back()[0].first_page() <= most_bytes;
    if (joins) {
      reads.back() = {reads.back().data(), &block + 1};
    } else {
      reads.emplace_back(&block, 1);
    }
  }
  return reads;
}

bool IsIntact(const Block& block, const char* bytes) {
  const auto size = static_cast<size_t>(block.end() - block.begin());
  return Checksum({bytes, size}) == block.shard->checksums[block.index] &&
         std::all_of(bytes + size, bytes + size + block.padding(), std::logical_not());
}

void Scatter(const Block& block, const char* bytes) {
  const int64_t from = block.begin() - block.shard->header_bytes;
  block.runs->ForEach(
      from, block.end() - block.shard->header_bytes,
      [&](int64_t at, char* to, int64_t count) { CopyBytes(to, bytes + at - from, count); });
}

// A buffer and an open file, which a thread borrows for one read. A large job has more files than
// a process may hold open.
struct Desk {
  Arena buffer{kLargestReadBytes};
  std::optional<InputFile> file;
  int32_t rank = -1;

  const char* Read(const fs::path& folder, const Manifest& manifest, int32_t of_rank,
                   int64_t offset, int64_t bytes) {
    if (std::exchange(rank, of_rank) != of_rank || !file) {
      file.emplace(folder / DataName(manifest.token, rank), manifest.file_bytes[rank]);
    }
    file->Read(buffer.data(), bytes, offset);
    return buffer.data();
  }
};

class Desks {
 public:
  std::unique_ptr<Desk> Take() {
    const std::lock_guard lock(mutex_);
    if (free_.empty()) return std::make_unique<Desk>();
    std::unique_ptr<Desk> desk = std::move(free_.back());
    free_.pop_back();
    return desk;
  }
  void Give(std::unique_ptr<Desk> desk) {
    const std::lock_guard lock(mutex_);
    free_.push_back(std::move(desk));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Desk>> free_;
};

bool Holds(const Members& holders, int32_t rank) {
  return std::ranges::any_of(holders.runs, [&](const Members::Run& run) {
    const int64_t distance = int64_t{rank} - run.first;
    return distance == 0 || (run.stride > 0 && distance > 0 && distance % run.stride == 0 &&
                             distance / run.stride < run.count);
  });
}

Manifest WholeManifest(std::string_view metadata) {
  Manifest manifest = Unseal(metadata, kMetadataName, /*is_merged=*/true);
  if (!std::ranges::all_of(manifest.entries, Tiles)) throw Damaged(".metadata is malformed");
  return manifest;
}

}  // namespace

bool Reader::IsStock(const fs::path& folder) {
  return fs::is_regular_file(folder / kMetadataName) &&
         IsStockMetadata(ReadWhole(folder / kMetadataName));
}

bool Reader::IsStockMetadata(std::string_view metadata) {
  return !metadata.empty() && !EndsInFooter(metadata) && !StartsLikeOurMetadata(metadata);
}

Reader::Reader(const fs::path& folder)
    : folder_(folder), manifest_(WholeManifest(ReadWhole(folder / kMetadataName))) {}

Reader::Reader(std::string_view metadata, RemoteFiles remote)
    : remote_(std::move(remote)), manifest_(WholeManifest(metadata)) {}

std::vector<Reader::Choice> Reader::Choose(int32_t rank, int32_t world_size) const {
  std::vector<Choice> choices;
  std::vector<int64_t> holder_counts;
  absl::flat_hash_map<std::string, size_t> by_key(manifest_.entries.size());
  for (size_t index = 0; index < manifest_.entries.size(); ++index) {
    const Entry& entry = manifest_.entries[index];
    const auto [place, is_new] = by_key.try_emplace(KeyOf(entry.path), choices.size());
    if (is_new) {
      choices.push_back({index, !entry.differs, false});
      holder_counts.push_back(0);
    }
    Choice& choice = choices[place->second];
    if (world_size == manifest_.world_size) {
      if (Holds(entry.holders, rank)) choice = {index, true, true};
    } else {
      choice.held = (holder_counts[place->second] += entry.holders.size()) == manifest_.world_size;
    }
  }
  return choices;
}

void Reader::CheckFiles(int32_t rank, int32_t world_size) const {
  for (; rank < std::ssize(manifest_.file_bytes); rank += world_size) {
    const std::string name = DataName(manifest_.token, rank);
    if (remote_.size) {
      CheckSize(name, remote_.size(name), manifest_.file_bytes[rank]);
    } else {
      CheckSize(folder_ / name, manifest_.file_bytes[rank]);
    }
  }
}

void Reader::Read(const std::vector<Request>& requests, int threads) {
  std::deque<Runs> all_runs;
  std::vector<Block> blocks;
  for (const auto& [index, view] : requests) {
    const Entry& entry = manifest_.entries.at(index);
    if (view.strides.size() != entry.shape.size()) throw std::invalid_argument("another shape");
    for (const Shard& shard : entry.shards) {
      Runs runs(shard, view, entry.element_bytes);
      if (!runs.empty()) AddBlocks(entry, shard, all_runs.emplace_back(std::move(runs)), blocks);
    }
  }
  const std::vector<std::span<const Block>> reads =
      GroupIntoReads(blocks, remote_.read ? kLargestRemoteReadBytes : kLargestReadBytes);
  Desks desks;
  ForEachInParallel(reads.size(), std::max(threads, kFewestReaders), [&](size_t index) {
    const std::span<const Block> read = reads[index];
    const int32_t rank = read[0].shard->rank;
    const std::string name = DataName(manifest_.token, rank);
    std::unique_ptr<Desk> desk = desks.Take();
    const int64_t offset = read[0].first_page();
    const int64_t bytes = read.back().end_of_pages() - offset;
    const std::string fetched = remote_.read ? remote_.read(name, offset, bytes) : "";
    if (remote_.read && std::ssize(fetched) != bytes) throw Damaged(name + " is cut short");
    const char* data =
        remote_.read ? fetched.data() : desk->Read(folder_, manifest_, rank, offset, bytes);
    if (cancelled_) throw Error("the load was interrupted");
    for (const Block& block : read) {
      const int64_t at = block.shard->offset + block.begin();
      if (!IsIntact(block, data + (at - offset))) {
        throw Damaged(absl::StrCat(name, " fails its checksum in ", KeyOf(block.entry->path),
                                   ", after byte ", at));
      }
      Scatter(block, data + (at - offset));
    }
    FinishCopies();
    bytes_read_ += bytes;
    desks.Give(std::move(desk));
  });
}

}  // namespace stepwatch::checkpoint
