#include "checkpoint/loss_guard.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <memory>
#include <thread>

#include "temporary_folder.h"

namespace stepwatch::checkpoint {
namespace {

using testing::ElementsAre;

class LossGuardTest : public testing::Test {
 protected:
  void BeginSave() { guard_->Saving(root_.path(), ++serial_, MonotonicNs()); }

  void Commit(int64_t patience_ns = 600 * kSecond) {
    Progress progress(patience_ns);
    guard_->Settle(root_.path(), serial_, progress);
    const std::filesystem::path folder = root_.path() / Folder{serial_, serial_}.Name();
    std::filesystem::create_directory(folder);
    std::string metadata;
    Seal({}, metadata);
    std::ofstream(folder / kMetadataName) << metadata;
    EXPECT_EQ(Prune(root_.path(), serial_, {.keep = keep_}), "");
  }

  // Each ends with a save.
  void Steps(std::initializer_list<double> losses) {
    for (const double loss : losses) {
      guard_->Observe(loss, MonotonicNs());
      BeginSave();
      Commit();
    }
  }

  void Restart() {
    guard_ = std::make_unique<LossGuard>();
    guard_->Loaded(root_.path(), serial_);
  }

  std::vector<int64_t> Kept() const {
    std::vector<int64_t> serials;
    for (const Folder& folder : ListFolders(root_.path())) serials.push_back(folder.serial);
    return serials;
  }

  TemporaryFolder root_;
  std::unique_ptr<LossGuard> guard_ = std::make_unique<LossGuard>();
  int64_t serial_ = 0;
  int64_t keep_ = 1;
};

TEST_F(LossGuardTest, KeepsTheLastCheckpointBeforeANanThroughAnyNumberOfRestarts) {
  Steps({1, 1, NAN, NAN});
  EXPECT_THAT(Kept(), ElementsAre(4, 2));
  for (int restart = 0; restart < 10; ++restart) {
    Restart();
    Steps({NAN, NAN});
  }
  EXPECT_THAT(Kept(), ElementsAre(24, 4, 2));
}

TEST_F(LossGuardTest, ANanThatEndsTheJobIsRememberedByTheNext) {
  Steps({1, 1});
  guard_->Observe(INFINITY, MonotonicNs());
  Restart();
  Steps({1, 1});
  EXPECT_THAT(Kept(), ElementsAre(4, 2));
}

TEST_F(LossGuardTest, KeepsTheOneBeforeOnlyIfNoFiniteLossFollowedTheLast) {
  keep_ = 2;
  Steps({1, 1, 1, NAN, 1, 1, 1});
  EXPECT_THAT(Kept(), ElementsAre(7, 6, 3, 2));
  guard_->Observe(1, MonotonicNs());
  Steps({NAN, NAN, NAN});
  EXPECT_THAT(Kept(), ElementsAre(10, 9, 7, 3, 2));
}

TEST_F(LossGuardTest, NansThatComeAndGoDoNotFillTheDisk) {
  for (int round = 0; round < 20; ++round) Steps({1, 1, NAN});
  Steps({NAN, NAN});
  EXPECT_THAT(Kept(), ElementsAre(62, 59, 56));
  EXPECT_LE(std::distance(std::filesystem::directory_iterator(root_.path()), {}), 6);
}

TEST_F(LossGuardTest, AFailedSaveDoesNotTakeThePin) {
  Steps({1});
  BeginSave();
  guard_->Observe(1, MonotonicNs());
  Steps({NAN, NAN});
  EXPECT_THAT(Kept(), ElementsAre(4, 1));
}

TEST_F(LossGuardTest, ACommitWaitsForEarlierLossesOfADevice) {
  Steps({1, 1});
  const int64_t given_ns = MonotonicNs();
  guard_->Expect();
  BeginSave();
  const std::jthread device([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    guard_->Observe(NAN, given_ns);
    guard_->Delivered();
  });
  Commit();
  EXPECT_THAT(Kept(), ElementsAre(3, 2));
}

TEST_F(LossGuardTest, WhileADeviceIsSilentTheLastCheckpointBeforeThatStays) {
  Steps({1, 1});
  guard_->Expect();
  for (int save = 0; save < 3; ++save) {
    BeginSave();
    Commit(kMillisecond);
  }
  EXPECT_THAT(Kept(), ElementsAre(5, 2));
  guard_->Delivered();
  Steps({1});
  EXPECT_THAT(Kept(), ElementsAre(6));
}

TEST_F(LossGuardTest, ASaveFailsRatherThanPruneWhatItCannotPin) {
  Steps({1});
  std::filesystem::create_directory(root_.path() / Pin{Pin::Kind::kNan, 1}.Name());
  EXPECT_THROW(Steps({NAN}), Error);
  EXPECT_THAT(Kept(), ElementsAre(1));
}

}  // namespace
}  // namespace stepwatch::checkpoint
