#include "record/run_directory.h"

#include <gmock/gmock.h>

#include <future>
#include <set>

#include "temporary_folder.h"

namespace stepwatch {
namespace {

TEST(Attempts, RacingNodesOfOneLaunchAgree) {
  const TemporaryFolder run;
  for (int launch = 1; launch <= 20; ++launch) {
    std::vector<std::future<std::filesystem::path>> claims;
    for (const char* node : {"a", "b", "c", "d"}) {
      claims.push_back(
          std::async(std::launch::async, ClaimAttempt, run.path(), std::to_string(launch), node));
    }
    for (auto& claim : claims) {
      EXPECT_EQ(claim.get().filename(), "attempt-" + std::to_string(launch));
    }
  }
}

TEST(Attempts, ALaunchThatLooksTheSameOverwritesNothing) {
  const TemporaryFolder run;
  run.Write(SegmentPath(ClaimAttempt(run.path(), "key", "a"), "a", 1), "");
  const std::filesystem::path second = ClaimAttempt(run.path(), "key", "a");
  EXPECT_EQ(second.filename(), "attempt-2");
  CloseAttempt(second);
  EXPECT_EQ(ClaimAttempt(run.path(), "key", "b").filename(), "attempt-3");
}

TEST(Segments, AreOrderedByNumberWhateverTheCase) {
  const TemporaryFolder attempt;
  for (const char* name : {"n.10000.swr", "n.9999.SWR", "._n.0001.swr", "notes.txt"}) {
    attempt.Write(name, "");
  }
  EXPECT_THAT(ListSegments(attempt.path()),
              testing::ElementsAre(
                  testing::Pair("n", testing::ElementsAre(attempt.path() / "n.9999.SWR",
                                                          attempt.path() / "n.10000.swr"))));
}

}  // namespace
}  // namespace stepwatch
