#include "analysis/stragglers.h"

#include <gmock/gmock.h>

#include <random>

#include "simulated_job.h"

namespace stepwatch {
namespace {

OwnTimes Noisy(std::mt19937& random, size_t steps, size_t ranks) {
  std::student_t_distribution<double> heavy_tailed(3);
  OwnTimes times{steps, ranks, std::vector<double>(steps * ranks)};
  for (double& seconds : times.seconds) seconds = std::exp(0.012 * heavy_tailed(random));
  return times;
}

TEST(Detector, FindsASlowRankAtAnyScaleAndDatesIt) {
  std::mt19937 random(3);
  for (const size_t ranks : {2, 3, 4, 8, 64, 512}) {
    OwnTimes times = Noisy(random, 200, ranks);
    const size_t culprit = random() % ranks;
    for (size_t step = 120; step < times.steps; ++step) times.At(step, culprit) *= 1.1;
    const std::vector<SlowRank> slow = CompareRanks(times, 0.04).slow;
    ASSERT_EQ(slow.size(), 1) << ranks;
    EXPECT_EQ(slow[0].rank, culprit);
    EXPECT_NEAR(slow[0].first_step, 120, 3);
    EXPECT_NEAR(slow[0].slowdown, 0.1, 0.02);
    EXPECT_TRUE(slow[0].ongoing);
  }
}

TEST(Detector, IgnoresNoiseSpikesAndSmallDifferences) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 200; ++trial) {
    OwnTimes times = Noisy(random, 500, 2 + random() % 8);
    for (size_t step = 0; step < times.steps; ++step) times.At(step, 0) *= step % 10 == 0 ? 5 : 1;
    for (size_t step = 0; step < times.steps; ++step) times.At(step, 1) *= 1.015;
    ASSERT_TRUE(CompareRanks(times, 0.04).slow.empty()) << trial;
  }
}

// DDP: four buckets overlap with the backward pass, and only the last is waited for.
void RunOverlappedSteps(SimulatedJob& job, double slowdown, int rounds) {
  for (int step = 0; step < 60; ++step) {
    for (int32_t number = 0; number < 4; ++number) {
      SimulatedRank& rank = job[number];
      for (int round = 0; round < rounds; ++round) {
        const int64_t start_ns = rank.now_ns;
        for (int bucket = 1; bucket <= 4; ++bucket) {
          const int64_t due_ns = bucket * (25 * kMillisecond);
          const int64_t late_ns = std::llround(static_cast<double>(due_ns) * (1 + slowdown));
          rank.now_ns = start_ns + (number == 2 ? late_ns : due_ns);
          rank.Run({.tag = bucket, .flags = kAsync}, start_ns + late_ns - rank.now_ns);
        }
      }
      rank.EndStep();
    }
  }
}

TEST(OwnTime, OverlappedBucketsAreNotSummed) {
  for (const int rounds : {1, 3}) {
    SimulatedJob slow(4);
    RunOverlappedSteps(slow, 0.1, rounds);
    const Verdict verdict = slow.Judge();
    ASSERT_EQ(Gist(verdict), "straggler/compute[2]");
    EXPECT_NEAR(verdict.findings[0].figures.at("slowdown"), 0.1, 0.001);

    SimulatedJob nearly_even(4);
    RunOverlappedSteps(nearly_even, 0.03, rounds);
    EXPECT_EQ(Gist(nearly_even.Judge()), "");
  }
}

TEST(OwnTime, AWaitCountsThoughItsFinishIsRecordedAfterTheStep) {
  SimulatedJob job(2);
  for (int step = 0; step < 60; ++step) {
    for (const int32_t rank : {0, 1}) {
      job[rank].now_ns += (50 + 10 * rank) * kMillisecond;
      const SimulatedRank::Ref op = job[rank].Enter({.flags = kAsync});
      job[rank].now_ns += (11 - 10 * rank) * kMillisecond;
      job[rank].EndStep();
      job[rank].FollowUp(EventKind::kFinished, op);
    }
  }
  EXPECT_EQ(Gist(job.Judge()), "straggler/compute[1]");
}

TEST(OwnTime, TimeInTransferDilutesADifferenceInCompute) {
  SimulatedJob job(2);
  for (int step = 0; step < 60; ++step) {
    for (const int32_t rank : {0, 1}) {
      job[rank].now_ns += (20 + 2 * rank) * kMillisecond;
      job[rank].Run({}, (82 - 2 * rank) * kMillisecond);
      job[rank].EndStep();
    }
  }
  EXPECT_EQ(Gist(job.Judge()), "");
}

TEST(OwnTime, ALoaderWaitIsNamedAsTheCause) {
  SimulatedJob job(2);
  for (int step = 0; step < 60; ++step) {
    job[1].BeginPhase(PhaseKind::kData);
    job[1].now_ns += 20 * kMillisecond;
    job[1].Emit({.group = 1, .kind = EventKind::kPhaseEnded});
    job.Pass(kStepNs);
    job[0].Run({}, 20 * kMillisecond);
    job[1].Run();
    for (SimulatedRank& rank : job) rank.EndStep();
  }
  EXPECT_EQ(Gist(job.Judge()), "straggler/data[1]");
}

// Two pipelines of two stages: ranks 0 -> 1 and 2 -> 3.
std::string JudgePipelines(const std::vector<int64_t>& own_ms, const std::string& role = "") {
  SimulatedJob job(4);
  for (int32_t rank = 0; rank < 4; ++rank) {
    if (!role.empty()) job[rank].Add(Role{role});
    for (int step = 0; step < 60; ++step) {
      job[rank].now_ns += own_ms[rank] * kMillisecond;
      const SimulatedRank::Ref send = job[rank].BlockIn(Op::kSend, rank ^ 1);
      job[rank].now_ns += (100 - own_ms[rank]) * kMillisecond;
      job[rank].FollowUp(EventKind::kWaitEnded, send);
      job[rank].EndStep();
    }
  }
  return Gist(job.Judge());
}

TEST(Roles, StagesAreComparedOnlyWithTheirLikeUnlessTheUserSaysOtherwise) {
  EXPECT_EQ(JudgePipelines({40, 70, 40, 70}), "");
  EXPECT_EQ(JudgePipelines({40, 70, 50, 70}), "straggler/compute[2]");
  EXPECT_EQ(JudgePipelines({40, 70, 40, 70}, "same"), "straggler/compute[1]; straggler/compute[3]");
}

TEST(History, StaysBoundedAndKeepsTheSameStepsOnAllRanks) {
  SimulatedJob job(2);
  job.Train(100'000);
  const std::vector<StepSummary>& kept = job[0].Observe().summaries;
  EXPECT_LE(kept.size(), 3072);
  EXPECT_LT(kept.front().ordinal, 2000);
  EXPECT_TRUE(std::ranges::equal(kept, job[1].Observe().summaries, {}, &StepSummary::ordinal,
                                 &StepSummary::ordinal));
  EXPECT_LE(job[0].Observe().groups[0].operations.size(), 64);
}

}  // namespace
}  // namespace stepwatch
