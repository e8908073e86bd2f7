#include "checkpoint/commit.h"

#include <fcntl.h>

#include <fstream>

#include "analysis/words.h"
#include "checkpoint/checksum.h"
#include "checkpoint/dcp_format.h"
#include "checkpoint/files.h"
#include "checkpoint/loss_guard.h"
#include "checkpoint/merge.h"
#include "record/run_directory.h"

namespace stepwatch::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLongestPollNs = kSecond;
constexpr char kCommitAdvice[] =
    "Every rank must save the same steps, to a folder that all of them share";

struct OtherRankFailed : Error {
  using Error::Error;
};

// Changes while any rank writes there.
uint64_t Activity(const fs::path& folder) {
  uint64_t activity = 0;
  std::error_code gone;
  for (const fs::directory_entry& file : fs::directory_iterator(folder, gone)) {
    activity += Mix(Checksum(file.path().native()) + file.file_size(gone) +
                    file.last_write_time(gone).time_since_epoch().count());
  }
  return activity;
}

// NFS remembers that a name was absent until its folder is opened again.
void Revalidate(const fs::path& folder) { File(open(folder.c_str(), O_RDONLY | O_CLOEXEC)); }

void MakeDurableFolder(const fs::path& folder) {
  if (fs::is_directory(folder)) return;
  MakeDurableFolder(folder.parent_path());
  fs::create_directory(folder);
  SyncDirectory(folder.parent_path());
}

}  // namespace

std::string MetadataOf(std::vector<Manifest> by_rank) {
  const Manifest merged = Merge(std::move(by_rank));
  std::string metadata = DcpMetadata(merged);
  Seal(merged, metadata);
  return metadata;
}

fs::path Committer::Staged(int32_t rank, const char* extension) const {
  return to_.staging / FileName(to_.token, rank, extension);
}

fs::path Committer::Prepare() const {
  // A folder that is renamed in the end is made durable then.
  MakeDurableFolder(to_.staging == to_.folder ? to_.folder : to_.staging.parent_path());
  fs::create_directory(to_.staging);
  return to_.staging / DataName(to_.token, to_.rank);
}

bool Committer::AwaitOthers(Progress& progress, auto condition) const {
  const int64_t began_ns = MonotonicNs();
  uint64_t activity = 0;
  while (true) {
    for (const fs::path& folder : {to_.folder.parent_path(), to_.folder, to_.staging}) {
      Revalidate(folder);
    }
    if (fs::exists(Staged(0, "failed"))) {
      const std::string reason = ReadWhole(Staged(0, "failed"));
      throw OtherRankFailed(reason.empty() ? "another rank failed; see its output" : reason);
    }
    if (condition()) return true;
    // Rarely, since every rank lists every file. It gives up just before the general check would.
    if (progress.IsStalled(0.5)) {
      if (const uint64_t now = Activity(to_.staging); now != std::exchange(activity, now)) {
        progress.Advance([] {});
      } else if (progress.IsStalled(0.75)) {
        return false;
      }
    }
    progress.Sleep(std::clamp((MonotonicNs() - began_ns) / 16, kMillisecond, kLongestPollNs));
  }
}

void Committer::Finish(std::vector<Entry> entries, int64_t file_bytes, Progress& progress) {
  if (to_.retention.keep != 0) {
    LossGuard::OfProcess().Settle(to_.folder.parent_path(), to_.serial, progress);
  }
  Manifest own{to_.token, to_.step, to_.world_size, {file_bytes}, std::move(entries)};
  if (to_.is_spool) {
    progress.Sleep(0);  // throws if the save has been called off
    PublishManifest(own);
  } else if (to_.rank == 0) {
    Lead(std::move(own), progress);
  } else {
    Follow(own, progress);
  }
}

void Committer::Lead(Manifest own, Progress& progress) {
  std::vector<Manifest> manifests;
  manifests.push_back(std::move(own));
  const auto all_have_come = [&] {
    while (std::ssize(manifests) < to_.world_size) {
      const fs::path next = Staged(static_cast<int32_t>(manifests.size()), "manifest");
      if (!fs::exists(next)) return false;
      manifests.push_back(Unseal(ReadWhole(next), next.filename(), /*is_merged=*/false));
      progress.Advance([] {});
    }
    return true;
  };
  if (!AwaitOthers(progress, all_have_come)) {
    Ranks missing;
    for (int32_t rank = 1; rank < to_.world_size; ++rank) {
      if (!fs::exists(Staged(rank, "manifest"))) missing.push_back(rank);
    }
    throw Error("the part of " + RankList(missing) + " never came. " + kCommitAdvice);
  }
  for (int32_t rank = 0; rank < to_.world_size; ++rank) {
    const fs::path data = Staged(rank, "distcp");
    if (!fs::exists(data)) throw Error(data.string() + " was deleted while it was being saved");
  }
  const std::string metadata = MetadataOf(std::move(manifests));

  const bool in_place = to_.staging == to_.folder;
  if (in_place) SyncDirectory(to_.folder);  // the data's names, before anything refers to them
  progress.Sleep(0);                        // the last moment at which the save can be called off
  Publish(metadata, Staged(0, "draft"), to_.staging / kMetadataName);
  may_be_committed_ = in_place;
  SyncDirectory(to_.staging);
  if (!in_place) {
    fs::rename(to_.staging, to_.folder);
    may_be_committed_ = true;
    SyncDirectory(to_.folder.parent_path());
  }
}

std::string Committer::Tidy() const {
  if (to_.rank != 0 || to_.is_spool) return "";
  const bool in_place = to_.staging == to_.folder;
  // Before the others may begin their next save into this folder.
  std::string problem = in_place ? RemoveOtherSaves(to_.folder, to_.token) : "";
  for (int32_t rank = 1; rank < to_.world_size; ++rank) {
    std::error_code error;
    fs::remove(to_.folder / FileName(to_.token, rank, "manifest"), error);
    if (error) problem = error.message();
  }
  return in_place ? problem : problem + Prune(to_.folder.parent_path(), to_.serial, to_.retention);
}

void Committer::PublishManifest(const Manifest& own) const {
  std::string sealed;
  Seal(own, sealed);
  Publish(sealed, Staged(to_.rank, "draft"), Staged(to_.rank, "manifest"));
}

void Committer::Follow(const Manifest& own, Progress& progress) {
  PublishManifest(own);
  may_be_committed_ = true;
  const auto is_committed = [&] {
    return fs::exists(to_.folder / DataName(to_.token, to_.rank)) &&
           !fs::exists(to_.folder / FileName(to_.token, to_.rank, "manifest"));
  };
  try {
    if (!AwaitOthers(progress, is_committed)) {
      throw Error(std::string("rank 0 never committed it. ") + kCommitAdvice);
    }
  } catch (const OtherRankFailed&) {
    may_be_committed_ = false;
    throw;
  }
}

void Committer::Abandon(const std::string& reason) const noexcept try {
  if (may_be_committed_) return;
  std::error_code ignored;
  for (const char* extension : {"distcp", "draft", "manifest"}) {
    fs::remove(Staged(to_.rank, extension), ignored);
  }
  if (to_.is_spool) {
    fs::remove(to_.staging, ignored);
  } else if (to_.world_size == 1) {
    if (to_.staging == to_.folder) return;
    fs::remove(to_.staging / kMetadataName, ignored);
    fs::remove(to_.staging, ignored);
  } else if (!fs::exists(Staged(0, "failed"))) {
    fs::create_directories(to_.staging);
    std::ofstream(Staged(0, "failed")) << "on rank " << to_.rank << ", " << reason;
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the others will time out
}

}  // namespace stepwatch::checkpoint
