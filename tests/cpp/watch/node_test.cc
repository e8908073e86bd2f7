#include "watch/node.h"

#include <gmock/gmock.h>

#include <random>

#include "latest_attempt.h"
#include "record/run_directory.h"
#include "simulated_job.h"
#include "temporary_folder.h"

namespace stepwatch {
namespace {

using namespace std::chrono_literals;
using testing::Contains;
using testing::HasSubstr;

constexpr char kFirstFile[] = "attempt-1/node.0001.swr";

// Two ranks that both live in this process, with real rings and a real journal.
class RecordedNode : public testing::Test {
 protected:
  RecordedNode() {
    for (const int32_t rank : {0, 1}) {
      node.Attach({rank, 2, getpid(), "host"}, rings[rank].fd());
      rings[rank].Add(Group{1, 1, 1, true, "default", {{{0, 2, 1}}}});
    }
  }

  uint32_t Emit(int32_t rank, Event event) {
    event.time_ns = MonotonicNs();
    return rings[rank].Append(event);
  }
  uint32_t Enter(int32_t rank) {
    return Emit(rank,
                {.seq = steps + 1, .group = 1, .kind = EventKind::kEnqueued, .op = Op::kAllReduce});
  }
  void Train(uint32_t count) {
    for (const uint32_t end = steps + count; steps < end; ++steps) {
      for (const int32_t rank : {0, 1}) {
        Emit(rank, {.seq = Enter(rank), .group = 1, .kind = EventKind::kFinished});
        Emit(rank, {.value = steps, .kind = EventKind::kStepEnded});
      }
    }
    node.Poll();
    ASSERT_TRUE(node.Flush(60s));
  }
  void TimeOutWaitingForRankOne() {
    Emit(0, {.seq = Enter(0), .group = 1, .kind = EventKind::kFailed, .flags = kTimedOut});
    node.Poll();
    ASSERT_TRUE(node.Close(60s));
  }

  TemporaryFolder run;
  RingWriter rings[2];
  Node node{run.path(), {"launch", "node"}, {}, true};
  uint32_t steps = 0;
};

TEST_F(RecordedNode, ALongRunStaysBoundedAndItsEndIsStillDiagnosed) {
  for (int i = 0; i < 30; ++i) Train(10'000);
  TimeOutWaitingForRankOne();
  const auto files = ListSegments(run.path() / "attempt-1").at("node");
  ASSERT_EQ(files.size(), 2);
  EXPECT_LT(file_size(files[0]) + file_size(files[1]), 2 * (16 << 20));
  const Report report = ReadLatestAttempt(run.path());
  EXPECT_EQ(report.digests.at(1).steps, 300'000);
  EXPECT_EQ(report.digests.at(1).lost_events, 0);
  EXPECT_EQ(Gist(report.verdict), "rank_stalled/unknown[1]");
}

TEST_F(RecordedNode, DamageAnywhereIsNotedAndNeverMovesTheBlame) {
  for (int i = 0; i < 10; ++i) Train(3);
  TimeOutWaitingForRankOne();
  const std::string whole = run.Read(kFirstFile);
  std::mt19937 random(5);
  for (int trial = 0; trial < 600; ++trial) {
    std::string bytes = whole;
    const size_t at = random() % bytes.size();
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
    const bool is_cut = trial % 2 == 0;
    if (is_cut) bytes.resize(at + 1 + random() % (bytes.size() - at));
    run.Write(kFirstFile, bytes);
    try {
      const Verdict verdict = ReadLatestAttempt(run.path()).verdict;
      for (const Finding& finding : verdict.findings) {
        ASSERT_THAT(finding.ranks, testing::Each(1)) << trial;
      }
      ASSERT_THAT(verdict.notes, Contains(HasSubstr("node.0001.swr is"))) << trial;
      ASSERT_TRUE(is_cut || Gist(verdict) == "rank_stalled/unknown[1]") << trial;
    } catch (const UnreadableRecord&) {
      ASSERT_TRUE(is_cut) << trial;
    }
  }
}

TEST_F(RecordedNode, CpuDelaysAreNotedOnlyOnceAStepHasEndedAndAfterItsEvents) {
  if (!ProcFs().QueuedNs(getpid())) GTEST_SKIP() << "this kernel has no schedstat";
  Train(0);
  Train(3);
  Train(0);
  EXPECT_EQ(node.Steps(), 3);
  std::string kinds;
  ParseChunks(run.Read(kFirstFile), [&](Chunk&& chunk, bool) {
    const Note* note = std::get_if<Note>(&chunk.body);
    if (chunk.rank != 1) return;
    if (std::holds_alternative<EventRun>(chunk.body)) kinds += "events ";
    if (note != nullptr && std::holds_alternative<CpuDelays>(*note)) kinds += "delays ";
  });
  EXPECT_EQ(kinds, "events delays ");
}

TEST_F(RecordedNode, CpuDelaysOfARanksExitAreNotChargedToItsSteps) {
  Emit(0, {.kind = EventKind::kStepEnded});
  Emit(0, {.kind = EventKind::kLeft});
  Train(0);
  EXPECT_FALSE(ReadLatestAttempt(run.path()).digests.at(0).cpu_delays);
}

TEST_F(RecordedNode, ANewerFormatIsRefusedWithTheRemedy) {
  Train(3);
  std::string bytes = "STEPWTCH";
  Encoder(bytes).Put(kFormatVersion + 1);
  Encoder(bytes).Put(~(kFormatVersion + 1));
  run.Write(kFirstFile, bytes + run.Read(kFirstFile).substr(bytes.size()));
  EXPECT_THAT([&] { ReadLatestAttempt(run.path()); },
              testing::ThrowsMessage<UnreadableRecord>(HasSubstr("upgrade stepwatch")));
}

TEST_F(RecordedNode, WritingResumesWithNothingLostOnceStorageIsBack) {
  Node blocked(run.path() / "file/run", {"launch", "node"}, {}, true);
  run.Write("file", "");
  blocked.Attach({0, 1, getpid(), "host"}, rings[0].fd());
  Emit(0, {.kind = EventKind::kStepEnded});
  blocked.Poll();
  EXPECT_FALSE(blocked.Flush(60s));
  EXPECT_EQ(blocked.storage_error(), "Not a directory");
  std::filesystem::remove(run.path() / "file");
  EXPECT_TRUE(blocked.Flush(60s));
  EXPECT_EQ(ReadLatestAttempt(run.path() / "file/run").digests.at(0).steps, 1);
}

}  // namespace
}  // namespace stepwatch
