#include <gmock/gmock.h>

#include "simulated_job.h"

namespace stepwatch {
namespace {

// Rank 0 saves, as dcp.save does with a torch.save inside, and the others wait for it.
void TrainAndSave(SimulatedJob& job, int saves, int steps_between, int64_t save_ns) {
  for (int save = 0; save < saves; ++save) {
    job.Train(steps_between);
    job[0].BeginPhase(PhaseKind::kCheckpoint);
    job[0].BeginPhase(PhaseKind::kCheckpoint);
    job[0].now_ns += save_ns;
    job[0].EndPhase();
    job[0].EndPhase();
    for (SimulatedRank& rank : job) {
      rank.now_ns += kStepNs;
      rank.Run({}, &rank == &job[0] ? 0 : save_ns);
      rank.EndStep();
    }
  }
}

TEST(CheckpointStall, GivesTheShareOfTheRunAndBlamesNoRank) {
  SimulatedJob job(4);
  TrainAndSave(job, 5, 119, 2 * kSecond);
  const Verdict verdict = job.Judge();
  ASSERT_EQ(Gist(verdict), "checkpoint_stall/blocking[]");
  EXPECT_EQ(verdict.findings[0].summary,
            "blocking saves take 25% of the run; without that the job would run 33% faster");
  EXPECT_FALSE(verdict.findings[0].critical);
}

TEST(CheckpointStall, SparesRareCheapFinalAndBackgroundSaves) {
  SimulatedJob rare(2);
  TrainAndSave(rare, 5, 1000, 2 * kSecond);
  EXPECT_EQ(Gist(rare.Judge()), "");

  SimulatedJob cheap(2);
  TrainAndSave(cheap, 500, 1, 30 * kMillisecond);
  EXPECT_EQ(Gist(cheap.Judge()), "");

  SimulatedJob brief(2);
  TrainAndSave(brief, 2, 10, 5 * kSecond);
  brief[0].BeginPhase(PhaseKind::kCheckpoint);
  brief.Pass(60 * kSecond);
  brief[0].EndPhase();
  EXPECT_EQ(Gist(brief.Judge()), "");

  SimulatedJob background(2);
  for (int save = 0; save < 5; ++save) {
    background[0].BeginPhase(PhaseKind::kCheckpoint, 0, kBackground);
    background.Train(100);
    background[0].EndPhase(kBackground);
  }
  EXPECT_EQ(Gist(background.Judge()), "");
}

TEST(CheckpointStall, NamesSlowStorageButNotASmallOrLargeShard) {
  SimulatedJob job(4);
  TrainAndSave(job, 5, 20, 2 * kSecond);
  const auto write = [&](int32_t rank, int64_t megabytes, int64_t seconds) {
    job[rank].Add(
        Checkpoints{.saves = 5, .bytes = megabytes << 20, .writing_ns = seconds * kSecond});
  };
  write(0, 9000, 9);
  write(1, 1000, 1);
  write(2, 1000, 1);
  write(3, 1, 1);
  EXPECT_EQ(Gist(job.Judge()), "checkpoint_stall/blocking[]");
  write(0, 1000, 9);
  write(3, 1000, 1);
  EXPECT_EQ(Gist(job.Judge()), "checkpoint_stall/storage[0]");
}

TEST(Saves, OnEveryStepMakeNoStraggler) {
  for (const int32_t size : {2, 4}) {
    SimulatedJob job(size);
    TrainAndSave(job, 200, 0, 20 * kMillisecond);
    EXPECT_EQ(Gist(job.Judge()), "");
  }
}

TEST(Saves, AdviceEndsWithTheLatestCommitThatAnyRankHeardOf) {
  SimulatedJob job(2);
  job.Train(20);
  job[0].Add(Checkpoints{.committed = Commit{300, "/ckpt/300"}});
  job[1].Add(Checkpoints{.committed = Commit{400, "/ckpt/400"}});
  job[0].DieOf(SIGKILL);
  const Verdict verdict = job.Judge();
  EXPECT_THAT(verdict.findings.at(0).advice,
              testing::EndsWith(". Last committed checkpoint: step 400."));
  EXPECT_EQ(verdict.checkpoint->path, "/ckpt/400");
}

TEST(Saves, OneInTheBackgroundHidesAHangOnlyWhileItWrites) {
  SimulatedJob job(2);
  const uint32_t saving = job[0].AddGroup("saving", {0, 1});
  job[1].AddGroup("saving", {0, 1});
  job.Train(20);
  job[0].Enter();
  job[1].BeginPhase(PhaseKind::kCheckpoint, 0, kBackground);
  job.Pass(600 * kSecond);
  job[1].wrote_ns = job[1].now_ns;
  EXPECT_EQ(Gist(job.Judge()), "");
  for (SimulatedRank& rank : job) rank.Run({.group = saving, .flags = kBackground});
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "rank_stalled/unknown[1]");
  job[1].EndPhase(kBackground);
  EXPECT_EQ(Gist(job.Judge()), "rank_stalled/unknown[1]");
}

TEST(Saves, BytesThatStopAreAHangEvenAtStartUpAndExit) {
  SimulatedJob loading(2);
  loading[1].BeginPhase(PhaseKind::kLoad);
  EXPECT_EQ(Gist(loading.JudgeAfter(11)), "rank_stalled/checkpoint[1]");

  SimulatedJob leaving(2);
  leaving.Train(20);
  leaving[0].Finish();
  leaving[1].Emit({.kind = EventKind::kLeft});
  EXPECT_EQ(Gist(leaving.JudgeAfter(11)), "");
  leaving[1].BeginPhase(PhaseKind::kCheckpoint);
  EXPECT_EQ(Gist(leaving.JudgeAfter(20)), "rank_stalled/checkpoint[1]");
}

}  // namespace
}  // namespace stepwatch
