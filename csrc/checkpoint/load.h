// Reads a committed checkpoint. No byte reaches a tensor before its block's checksum has passed.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/runs.h"

namespace stepwatch::checkpoint {

// A checkpoint's files, where they are on no disk. Several threads call these at once.
struct RemoteFiles {
  std::function<std::optional<int64_t>(const std::string& name)> size;
  std::function<std::string(const std::string& name, int64_t offset, int64_t bytes)> read;
};

class Reader {
 public:
  // Whether `.metadata` is one that stock DCP wrote.
  static bool IsStock(const std::filesystem::path& folder);
  static bool IsStockMetadata(std::string_view metadata);
  // These throw Damaged.
  explicit Reader(const std::filesystem::path& folder);
  Reader(std::string_view metadata, RemoteFiles remote);

  const Manifest& manifest() const { return manifest_; }

  // For each key, the entry that is this rank's. Where values differ by rank and none is, the first
  // stands for the key, and `usable` is false.
  struct Choice {
    size_t entry;
    bool usable;
    bool held;  // this rank saved it, or every rank did
  };
  std::vector<Choice> Choose(int32_t rank, int32_t world_size) const;

  // Checks that files are there and whole. The ranks divide that between them.
  void CheckFiles(int32_t rank, int32_t world_size) const;

  struct Request {
    size_t entry;
    View view;  // in host memory
  };
  void Read(const std::vector<Request>& requests, int threads);
  // These two are for another thread than the one that reads.
  int64_t bytes_read() const { return bytes_read_; }
  void Cancel() { cancelled_ = true; }

 private:
  const std::filesystem::path folder_;
  const RemoteFiles remote_;  // in place of the folder, if set
  const Manifest manifest_;
  std::atomic<int64_t> bytes_read_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace stepwatch::checkpoint
