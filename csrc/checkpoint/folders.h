// The names of checkpoints and of their files, and the only code that decides to delete any.
//
//   ROOT/step-00000400.7/            the seventh save into ROOT, committed
//   ROOT/.step-00000500.8.partial/   being written, or abandoned
//   ROOT/.step-00000100.4.pruned/    being deleted
//   ROOT/.before-nan.5               an empty file that keeps the fifth save from being pruned
#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace stepwatch::checkpoint {

inline constexpr char kMetadataName[] = ".metadata";

// The token keeps two saves into one folder apart.
std::string FileName(uint64_t token, int32_t rank, const char* extension);
inline std::string DataName(uint64_t token, int32_t rank) {
  return FileName(token, rank, "distcp");
}

// Nothing, unless FileName gives that name.
std::optional<uint64_t> TokenOf(const std::filesystem::path& file);

struct Folder {
  enum class State { kCommitted, kPartial, kPruned };
  int64_t serial = 0;
  int64_t step = 0;
  State state = State::kCommitted;

  std::string Name() const;
};

std::optional<Folder> ParseFolder(const std::string& name);

// Keeps the latest checkpoint that is no later than save `serial`, whose own may have failed.
struct Pin {
  enum class Kind {
    kNan,
    kNanFromStart,  // no finite loss came first, so that checkpoint may be the cause
    kUnseenLosses,  // a device has not delivered them; it holds for one commit
  };
  Kind kind{};
  int64_t serial = 0;

  std::string Name() const;
  auto operator<=>(const Pin&) const = default;
};

std::optional<Pin> ParsePin(const std::string& name);

// The latest save first. It leaves out folders that pruning has emptied of all but a user's files.
std::vector<Folder> ListFolders(const std::filesystem::path& root);
int64_t LastSerial(const std::filesystem::path& root);

struct Retention {
  int64_t keep = 0;  // 0 keeps all
  int64_t keep_every = 0;
  std::vector<std::string> damaged;  // names that must not count towards `keep`
};

// What stepwatch has put in a root, on a disk or at a URL.
struct Inventory {
  std::vector<Folder> folders;
  std::vector<Pin> pins;
  int64_t last_begun = 0;  // the latest save that any rank may have begun
};

struct Obsolete {
  std::vector<Folder> folders;
  std::vector<Pin> pins;
};

// What the commit of save `serial` has made obsolete.
Obsolete FindObsolete(Inventory root, int64_t serial, const Retention& retention);

// Deletes that from a disk. Returns what went wrong, if anything.
std::string Prune(const std::filesystem::path& root, int64_t serial, const Retention& retention);

// Deletes the files of stepwatch's other saves into this folder, and returns the same.
std::string RemoveOtherSaves(const std::filesystem::path& folder, uint64_t token);

}  // namespace stepwatch::checkpoint
