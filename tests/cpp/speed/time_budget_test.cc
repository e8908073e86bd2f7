#include "analysis/speed/time_budget.h"

#include "speed/trials.h"

namespace stepwatch {
namespace {

// 4 s of start-up, then 100 steps of 100 ms, with a save of 1 s on rank 0 before the last 20.
void Train(SimulatedTraining& training) {
  training.job.Pass(3900 * kMillisecond);
  training.Run(101, [](Script& script) {
    if (script.rank == 0 && script.step == 81) script.Save(1000);
    script.Load(5);
    script.Compute(script.rank == 0 ? 85 : 65);
    script.Meet({}, 10);
  });
}

double SumOf(const TimeBudget& time) {
  return time.startup + time.compute + time.data + time.communication + time.waiting +
         time.checkpoints + time.hangs + time.lost_work + time.shutdown;
}

TEST(WallTime, OfAFinishedRunIsSplitIntoItsParts) {
  SimulatedTraining training(2);
  Train(training);
  training.job.Pass(kSecond);
  for (SimulatedRank& rank : training.job) rank.Finish();
  const TimeBudget time = *training.job.Judge().time;
  EXPECT_NEAR(time.wall, 16, 0.01);
  EXPECT_NEAR(SumOf(time), time.wall, 1e-6);
  EXPECT_NEAR(time.startup, 4, 0.01);
  EXPECT_NEAR(time.compute, 7.5, 0.02);
  EXPECT_NEAR(time.data, 0.5, 0.01);
  EXPECT_NEAR(time.communication, 1, 0.02);
  EXPECT_NEAR(time.waiting, 1, 0.02);
  EXPECT_NEAR(time.checkpoints, 1, 0.01);
  EXPECT_NEAR(time.shutdown, 1, 0.01);
  EXPECT_EQ(time.hangs + time.lost_work, 0);
}

TEST(WallTime, AHangLosesTheWorkSinceTheLastSave) {
  SimulatedTraining training(2);
  Train(training);
  training.job[0].Enter();
  training.job.Pass(60 * kSecond);
  EXPECT_EQ(training.job.Judge().time->lost_work, 0);  // it may yet go on
  for (SimulatedRank& rank : training.job) {
    rank.Add(Teardown{rank.now_ns, Teardown::Reason::kHangTimeout});
  }
  const TimeBudget time = *training.job.Judge().time;
  EXPECT_NEAR(time.hangs, 60, 0.01);
  EXPECT_NEAR(time.lost_work, 2, 0.05);
  EXPECT_NEAR(SumOf(time), time.wall, 1e-6);
}

LostWork LostBy(SimulatedJob& job) { return WorkSinceCheckpoint(job.Observe(), job.Judge()); }

TEST(LostWork, CountsFromTheLastCommitThatAnyRankHeardOf) {
  SimulatedJob job(2);
  job.Train(30);
  EXPECT_EQ(LostBy(job).steps, 30);
  job[0].Add(Checkpoints{.saves = 1, .committed = Commit{29, "step-29", job[0].now_ns}});
  EXPECT_EQ(LostBy(job).steps, 0);
  EXPECT_EQ(LostBy(job).seconds, 0);
  job.Train(12);
  job.Pass(60 * kSecond);
  EXPECT_EQ(LostBy(job).steps, 12);
  EXPECT_NEAR(LostBy(job).seconds, 12 * Seconds(kStepNs), 0.001);
}

TEST(LostWork, IsAllOfAnAttemptThatResumedAndNeverFinishedASave) {
  SimulatedJob job(1);
  job[0].Add(Checkpoints{.committed = Commit{-1, "loaded"}});
  job.Train(10);
  job[0].BeginPhase(PhaseKind::kCheckpoint);
  job.Pass(kSecond);
  job[0].EndPhase();
  EXPECT_EQ(LostBy(job).steps, 10);
  EXPECT_NEAR(LostBy(job).seconds, 9 * Seconds(kStepNs), 0.001);
}

TEST(LostWork, HasATimeButNoStepsAfterASaveThatNamesNone) {
  SimulatedTraining training(2);
  Train(training);
  EXPECT_EQ(LostBy(training.job).steps, std::nullopt);
  EXPECT_NEAR(LostBy(training.job).seconds, 2, 0.25);
}

TEST(WallTime, ARunWithNoStepsHasNoVerdictOnSpeed) {
  SimulatedJob job(2);
  job.Pass(kSecond);
  const Verdict verdict = job.Judge();
  EXPECT_EQ(Gist(verdict), "");
  EXPECT_FALSE(verdict.profile);
  EXPECT_NEAR(verdict.time->startup, 1, 1e-6);
  EXPECT_THAT(verdict.notes, testing::Contains(testing::HasSubstr("Not enough data")));
}

TEST(WallTime, AStallCountsOnceWhetherOrNotItsStepWasTimed) {
  for (const int stalled_step : {200, 201}) {
    SimulatedJob job(2);
    for (SimulatedRank& rank : job) {
      for (int step = 0; step <= 400; ++step) {
        rank.now_ns += kSecond;
        const SimulatedRank::Ref op = rank.Enter({.flags = kOnDevice});
        for (const EventKind kind : {EventKind::kReached, EventKind::kFinished}) {
          rank.Emit({.value = step % 4 == 0 ? rank.now_ns : 0,
                     .seq = op.id,
                     .group = op.group,
                     .kind = kind});
          if (step == stalled_step && kind == EventKind::kReached) rank.now_ns += 400 * kSecond;
        }
        rank.EndStep();
      }
    }
    EXPECT_NEAR(job.Judge().time->compute, 400, 30) << stalled_step;
  }
}

TEST(WallTime, TheMeanStepDoesNotFavourTheRecentOnes) {
  SimulatedTraining training(1);
  const double mean = training.Run(
      20'000, [](Script& script) { script.Compute(script.step < 19'000 ? 100 : 200); });
  EXPECT_NEAR(training.job.Judge().profile->step.seconds, mean, 0.002);
}

}  // namespace
}  // namespace stepwatch
