// Keeps the last checkpoint before a NaN from being pruned.
//
// The rank that sees the NaN leaves a pin in the folder, where it outlives the job. No rank lets a
// save commit before it has seen all earlier losses, so the rank that prunes finds every pin.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "checkpoint/folders.h"
#include "checkpoint/progress.h"

namespace stepwatch::checkpoint {

class LossGuard {
 public:
  // Never destroyed: a device's poller calls it until the process is gone.
  static LossGuard& OfProcess();

  // From `captured_ns` on, the job's state goes back to save `serial` of that folder.
  void Saving(const std::filesystem::path& root, int64_t serial, int64_t captured_ns);
  void Loaded(const std::filesystem::path& root, int64_t serial);

  void Observe(double loss, int64_t given_ns);
  // Around a loss that a device has yet to deliver.
  void Expect();
  void Delivered();

  // Returns once the pins for all losses before that save are in the folder, or throws.
  void Settle(const std::filesystem::path& root, int64_t serial, Progress& progress);

 private:
  struct Save {
    int64_t serial = 0;
    int64_t captured_ns = 0;
    int64_t losses_expected = 0;
  };
  struct Root {
    std::deque<Save> saves;  // the latest, oldest first
    std::set<Pin> owed;      // those that could not be written yet
    std::set<Pin> written;
  };

  void Remember(Root& root, int64_t serial, int64_t captured_ns) const;
  void OweForNan(Root& root) const;
  // Returns what went wrong, if anything.
  static std::string WritePins(const std::filesystem::path& path, Root& root);

  std::mutex mutex_;
  std::map<std::filesystem::path, Root> roots_;
  int64_t finite_ns_ = 0;  // of the latest finite loss since the start or a load
  int64_t nan_ns_ = 0;     // of the first loss after that, if it was not finite
  std::atomic<int64_t> expected_ = 0;
  std::atomic<int64_t> delivered_ = 0;
};

}  // namespace stepwatch::checkpoint
