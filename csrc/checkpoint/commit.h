// How the ranks make one checkpoint of their files, through the file system alone.
//
// Each rank syncs its data and publishes a manifest. Rank 0 merges the manifests into `.metadata`,
// renames the folder, and deletes the manifests, which tells the others that it is done.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/folders.h"
#include "checkpoint/manifest.h"
#include "checkpoint/progress.h"

namespace stepwatch::checkpoint {

struct Destination {
  // Where these are one folder, the rename of `.metadata` is the commit, and nothing is pruned.
  std::filesystem::path staging;
  std::filesystem::path folder;
  uint64_t token = 0;
  int64_t serial = 0;
  int64_t step = 0;
  int32_t rank = 0;
  int32_t world_size = 1;
  Retention retention;
  int64_t captured_ns = MonotonicNs();
  // The folder is this rank's alone, and the save ends with its manifest. Another process uploads
  // both files, and commits them.
  bool is_spool = false;
};

// The contents of `.metadata`, from every rank's manifest, in order.
std::string MetadataOf(std::vector<Manifest> by_rank);

class Committer {
 public:
  explicit Committer(Destination destination) : to_(std::move(destination)) {}

  // Makes the folder, and returns the path of this rank's data.
  std::filesystem::path Prepare() const;
  // Once that data is durable. Returns when the checkpoint is.
  void Finish(std::vector<Entry> entries, int64_t file_bytes, Progress& progress);
  // After Finish. Returns what could not be deleted, if anything.
  std::string Tidy() const;
  // Frees this rank's space and tells the others, as far as the storage allows.
  void Abandon(const std::string& reason) const noexcept;

 private:
  std::filesystem::path Staged(int32_t rank, const char* extension) const;
  void Lead(Manifest own, Progress& progress);
  void PublishManifest(const Manifest& own) const;
  void Follow(const Manifest& own, Progress& progress);
  // False if the other ranks' bytes stopped before `condition` held.
  bool AwaitOthers(Progress& progress, auto condition) const;

  const Destination to_;
  bool may_be_committed_ = false;
};

}  // namespace stepwatch::checkpoint
