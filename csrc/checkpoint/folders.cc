#include "checkpoint/folders.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <optional>
#include <span>

#include "absl/strings/str_format.h"
#include "checkpoint/manifest.h"
#include "record/run_directory.h"

namespace stepwatch::checkpoint {
namespace {

namespace fs = std::filesystem;
using State = Folder::State;

// Ranks may see one NaN a step apart, and so pin up to three saves for it.
constexpr int kNanPinsKept = 3;

// The serials that stay pinned. Other pins go to `spent`, so that NaNs that come and go cannot fill
// the disk.
std::vector<int64_t> RenewPins(std::vector<Pin> pins, int64_t last_begun, std::vector<Pin>& spent) {
  std::ranges::sort(pins, std::greater(), &Pin::serial);
  // Any later pin is of checkpoints that are gone.
  const auto current =
      std::ranges::find_if(pins, [&](Pin pin) { return pin.serial <= last_begun; });
  std::vector<Pin> kept;
  std::optional<Pin> first_bad_start;  // since the latest NaN; later starts only resumed from it
  int nans = 0;
  for (const Pin pin : std::span(current, pins.end())) {
    if (pin.kind == Pin::Kind::kNanFromStart) {
      if (nans == 0) first_bad_start = pin;
    } else if (pin.kind == Pin::Kind::kUnseenLosses || nans++ < kNanPinsKept) {
      kept.push_back(pin);
    }
  }
  if (first_bad_start) kept.push_back(*first_bad_start);
  std::vector<int64_t> serials;
  for (const Pin pin : pins) {
    const bool holds = std::ranges::count(kept, pin) > 0;
    if (holds) serials.push_back(pin.serial);
    if (!holds || pin.kind == Pin::Kind::kUnseenLosses) spent.push_back(pin);
  }
  return serials;
}

void SortLatestFirst(std::vector<Folder>& folders) {
  std::ranges::sort(folders, std::greater(),
                    [](const Folder& folder) { return std::pair(folder.serial, folder.step); });
}

bool HoldsCheckpointFiles(const fs::path& folder) {
  std::error_code error;  // a folder that cannot be read is reported when it is loaded
  const fs::directory_iterator files(folder, error);
  // Pruning never leaves an empty one, so something else has emptied it.
  return error || files == fs::directory_iterator() ||
         std::ranges::any_of(files, [](const fs::directory_entry& file) {
           return file.path().filename() == kMetadataName || TokenOf(file.path());
         });
}

bool WasCommittedByUs(const fs::path& folder) {
  std::string footer(kFooterBytes, '\0');
  std::ifstream file(folder / kMetadataName, std::ios::binary);
  file.seekg(-std::ssize(footer), std::ios::end).read(footer.data(), std::ssize(footer));
  return EndsInFooter(footer);
}

void RemoveOurFiles(const fs::path& folder, std::optional<uint64_t> spared) {
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    const std::optional<uint64_t> token = TokenOf(file.path());
    if (token && token != spared) fs::remove(file.path());
  }
}

// The rename comes first, so that a kill never leaves half a checkpoint under a committed name.
void Delete(const fs::path& root, Folder folder) {
  const fs::path before = root / folder.Name();
  const bool was_committed = folder.state != State::kPartial;
  if (was_committed) folder.state = State::kPruned;
  const fs::path hidden = root / folder.Name();
  if (hidden != before) {
    fs::rename(before, hidden);
    SyncDirectory(root);
  }
  fs::remove(hidden / kMetadataName);
  RemoveOurFiles(hidden, std::nullopt);
  if (fs::is_empty(hidden)) {
    fs::remove(hidden);
  } else if (was_committed) {
    folder.state = State::kCommitted;
    fs::rename(hidden, root / folder.Name());  // the user's own files stay where they were put
  }
}

std::vector<Folder> ListAll(const fs::path& root) {
  std::vector<Folder> folders;
  if (!fs::exists(root)) return folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    if (const std::optional<Folder> folder = ParseFolder(entry.path().filename())) {
      folders.push_back(*folder);
    }
  }
  SortLatestFirst(folders);
  return folders;
}

}  // namespace

std::string FileName(uint64_t token, int32_t rank, const char* extension) {
  return absl::StrFormat("__%d_%016x.%s", rank, token, extension);
}

std::optional<uint64_t> TokenOf(const fs::path& file) {
  const std::string name = file.filename();
  int32_t rank = 0;
  uint64_t token = 0;
  if (std::sscanf(name.c_str(), "__%9" SCNd32 "_%16" SCNx64, &rank, &token) != 2) {
    return std::nullopt;
  }
  for (const char* extension : {"distcp", "manifest", "draft", "failed"}) {
    if (name == FileName(token, rank, extension)) return token;
  }
  return std::nullopt;
}

std::string Folder::Name() const {
  std::string name = absl::StrFormat("step-%08d.%d", step, serial);
  if (state == State::kCommitted) return name;
  return "." + name + (state == State::kPartial ? ".partial" : ".pruned");
}

// A name is ours only if we would write it just so.
std::optional<Folder> ParseFolder(const std::string& name) {
  Folder folder;
  if (std::sscanf(name.c_str() + (name.starts_with('.') ? 1 : 0), "step-%18" SCNd64 ".%18" SCNd64,
                  &folder.step, &folder.serial) != 2) {
    return std::nullopt;
  }
  for (const State state : {State::kCommitted, State::kPartial, State::kPruned}) {
    folder.state = state;
    if (folder.Name() == name) return folder;
  }
  return std::nullopt;
}

std::string Pin::Name() const {
  constexpr const char* kWords[] = {"before-nan", "before-nan-from-start", "before-unseen-losses"};
  return absl::StrFormat(".%s.%d", kWords[static_cast<int>(kind)], serial);
}

std::optional<Pin> ParsePin(const std::string& name) {
  Pin pin;
  if (std::sscanf(name.c_str(), ".%*[^.].%18" SCNd64, &pin.serial) != 1) return std::nullopt;
  using enum Pin::Kind;
  for (const Pin::Kind kind : {kNan, kNanFromStart, kUnseenLosses}) {
    pin.kind = kind;
    if (pin.Name() == name) return pin;
  }
  return std::nullopt;
}

std::vector<Folder> ListFolders(const fs::path& root) {
  std::vector<Folder> folders = ListAll(root);
  std::erase_if(folders, [&](const Folder& folder) {
    return folder.state == State::kCommitted && !HoldsCheckpointFiles(root / folder.Name());
  });
  return folders;
}

int64_t LastSerial(const fs::path& root) {
  const std::vector<Folder> folders = ListAll(root);
  return folders.empty() ? 0 : folders.front().serial;
}

Obsolete FindObsolete(Inventory root, int64_t serial, const Retention& retention) {
  Obsolete obsolete;
  int64_t kept = 0;
  std::vector<int64_t> pins = RenewPins(std::move(root.pins), root.last_begun, obsolete.pins);
  SortLatestFirst(root.folders);
  for (const Folder& folder : root.folders) {
    if (folder.serial > serial) continue;
    if (folder.state == State::kCommitted) {
      if (retention.keep == 0) continue;
      const bool is_whole = std::ranges::count(retention.damaged, folder.Name()) == 0;
      const auto holds_it = [&](int64_t pinned) { return pinned >= folder.serial; };
      const bool is_pinned = is_whole && std::erase_if(pins, holds_it) > 0;
      if (kept < retention.keep) {
        kept += is_whole;
        continue;
      }
      if (is_pinned) continue;
      if (retention.keep_every != 0 && folder.step % retention.keep_every == 0) continue;
    }
    if (folder.serial != serial) obsolete.folders.push_back(folder);
  }
  return obsolete;
}

std::string Prune(const fs::path& root, int64_t serial, const Retention& retention) try {
  // Another rank may have begun the next save.
  Inventory inventory{.folders = ListAll(root), .last_begun = serial + 1};
  std::erase_if(inventory.folders, [&](const Folder& folder) {
    const fs::path path = root / folder.Name();
    const bool is_committed = folder.state == State::kCommitted;
    return fs::is_symlink(path) ||
           (is_committed && (retention.keep == 0 || !WasCommittedByUs(path)));
  });
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    if (const auto pin = ParsePin(entry.path().filename())) inventory.pins.push_back(*pin);
  }
  const Obsolete obsolete = FindObsolete(std::move(inventory), serial, retention);
  for (const Pin pin : obsolete.pins) {
    std::error_code ignored;  // it holds nothing back any more
    fs::remove(root / pin.Name(), ignored);
  }
  std::string problem;
  for (const Folder& folder : obsolete.folders) {
    try {
      Delete(root, folder);
    } catch (const std::system_error& error) {
      problem = error.what();
    }
  }
  return problem;
} catch (const std::system_error& error) {
  return error.what();
}

std::string RemoveOtherSaves(const fs::path& folder, uint64_t token) try {
  RemoveOurFiles(folder, token);
  return "";
} catch (const std::system_error& error) {
  return error.what();
}

}  // namespace stepwatch::checkpoint
