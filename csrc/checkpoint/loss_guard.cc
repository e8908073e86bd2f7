#include "checkpoint/loss_guard.h"

#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>

#include "record/file.h"

namespace stepwatch::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSavesRemembered = 64;
// The save has waited for the device already, unless all its tensors are on the host.
constexpr int64_t kPatienceNs = 10 * kSecond;

}  // namespace

LossGuard& LossGuard::OfProcess() {
  static LossGuard* guard = [] {
    // A child has neither its parent's saves nor the thread that may hold the lock.
    pthread_atfork(nullptr, nullptr, [] { guard = new LossGuard; });
    return new LossGuard;
  }();
  return *guard;
}

void LossGuard::Remember(Root& root, int64_t serial, int64_t captured_ns) const {
  root.saves.push_back({serial, captured_ns, expected_});
  if (root.saves.size() > kSavesRemembered) root.saves.pop_front();
  root.written.clear();  // pruning may have removed them since
}

void LossGuard::Saving(const fs::path& path, int64_t serial, int64_t captured_ns) {
  const std::lock_guard lock(mutex_);
  Root& root = roots_[path];
  if (root.saves.empty()) {
    root.saves.push_back({.serial = serial - 1});
    if (nan_ns_ != 0) OweForNan(root);
  }
  Remember(root, serial, captured_ns);
}

void LossGuard::Loaded(const fs::path& path, int64_t serial) {
  const std::lock_guard lock(mutex_);
  Remember(roots_[path], serial, MonotonicNs());
  finite_ns_ = nan_ns_ = 0;
}

// A loss shows the weights of the step before, so a save that no finite loss has followed may hold
// the NaN already. Then the last one that a finite loss did follow is pinned too.
void LossGuard::OweForNan(Root& root) const {
  const Pin::Kind kind = finite_ns_ != 0 ? Pin::Kind::kNan : Pin::Kind::kNanFromStart;
  for (const int64_t moment_ns : {nan_ns_, finite_ns_}) {
    const auto is_before = [&](const Save& save) { return save.captured_ns < moment_ns; };
    const auto save = std::find_if(root.saves.rbegin(), root.saves.rend(), is_before);
    if (save != root.saves.rend()) root.owed.insert({kind, save->serial});
  }
}

void LossGuard::Observe(double loss, int64_t given_ns) {
  const std::lock_guard lock(mutex_);
  const bool is_finite = std::isfinite(loss);
  const bool begins = !is_finite && nan_ns_ == 0;
  // Then the job had not merely resumed from a checkpoint that holds a NaN.
  const bool first_passes = is_finite && nan_ns_ != 0 && finite_ns_ == 0;
  if (begins) nan_ns_ = given_ns;
  if (first_passes) finite_ns_ = nan_ns_;
  if (begins || first_passes) {
    // At once, since the script may be about to end.
    for (auto& [path, root] : roots_) {
      OweForNan(root);
      WritePins(path, root);
    }
  }
  if (is_finite) {
    finite_ns_ = given_ns;
    nan_ns_ = 0;
  }
}

void LossGuard::Expect() { ++expected_; }
void LossGuard::Delivered() { ++delivered_; }

std::string LossGuard::WritePins(const fs::path& path, Root& root) try {
  while (!root.owed.empty()) {
    const Pin pin = *root.owed.begin();
    if (pin.serial > 0 && !root.written.contains(pin)) {
      const fs::path name = path / pin.Name();
      const File file(CheckErrno(open(name.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0666),
                                 "create " + name.string()));
      root.written.insert(pin);
    }
    root.owed.erase(pin);
  }
  return "";
} catch (const std::system_error& error) {
  return error.what();
}

void LossGuard::Settle(const fs::path& path, int64_t serial, Progress& progress) {
  std::unique_lock lock(mutex_);
  const auto known = roots_.find(path);
  if (known == roots_.end()) return;
  Root& root = known->second;
  const auto save =
      std::ranges::find(root.saves.rbegin(), root.saves.rend(), serial, &Save::serial);
  if (save == root.saves.rend()) return;
  const int64_t due = save->losses_expected;
  lock.unlock();

  const int64_t deadline_ns = MonotonicNs() + kPatienceNs;
  // Well before the other ranks would give up on this one.
  while (delivered_ < due && MonotonicNs() < deadline_ns && !progress.IsStalled(0.25)) {
    progress.Sleep(kMillisecond);
  }
  lock.lock();
  if (delivered_ < due) {
    const auto is_seen = [&](const Save& earlier) { return earlier.losses_expected <= delivered_; };
    const auto seen = std::find_if(root.saves.rbegin(), root.saves.rend(), is_seen);
    if (seen != root.saves.rend()) root.owed.insert({Pin::Kind::kUnseenLosses, seen->serial});
  }
  if (const std::string problem = WritePins(path, root); !problem.empty()) {
    throw Error("its commit would have pruned the last checkpoint before a NaN: " + problem);
  }
}

}  // namespace stepwatch::checkpoint
