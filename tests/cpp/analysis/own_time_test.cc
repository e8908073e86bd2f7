// The first stage's account of each step: what counts as waiting, and what is kept.

#include <gmock/gmock.h>

#include "simulated_job.h"

namespace stepwatch {
namespace {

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
  EXPECT_EQ(Gist(job.Judge()), "comm_bound/exposed[]");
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

TEST(OwnTime, ALoaderOnAPrefetchingThreadHoldsNobodyUp) {
  SimulatedJob job(2);
  for (int step = 0; step < 60; ++step) {
    for (SimulatedRank& rank : job) rank.BeginPhase(PhaseKind::kData, 0, kBackground);
    job.Pass(kStepNs);
    for (SimulatedRank& rank : job) rank.EndPhase(kBackground);
    job.Train(1);
  }
  EXPECT_EQ(job.Judge().profile->step.data, 0);
}

TEST(OwnTime, ATransferThatIsWaitedForInTheNextStepIsHiddenByCompute) {
  SimulatedJob job(2);
  for (SimulatedRank& rank : job) {
    for (int step = 0; step < 60; ++step) {
      const SimulatedRank::Ref op = rank.Enter({.flags = kAsync});
      rank.now_ns += 40 * kMillisecond;
      rank.FollowUp(EventKind::kFinished, op);
      rank.now_ns += 10 * kMillisecond;
      rank.EndStep();
      rank.FollowUp(EventKind::kWaitBegan, op);
      rank.FollowUp(EventKind::kWaitEnded, op);
    }
  }
  const Verdict verdict = job.Judge();
  EXPECT_EQ(Gist(verdict), "");
  EXPECT_NEAR(verdict.transfers.at(0).durations->p50, 0.04, 1e-4);
}

void Mark(SimulatedRank& rank, EventKind kind, int64_t device_ns, SimulatedRank::Ref of = {}) {
  rank.Emit({.value = device_ns, .seq = of.id, .group = of.group, .kind = kind});
}

void EndStepOnDevice(SimulatedRank& rank, int step, int64_t device_ns) {
  const uint32_t id = rank.Emit({.value = step, .kind = EventKind::kStepEnded, .flags = kOnDevice});
  Mark(rank, EventKind::kStepReached, device_ns, {0, id});
}

// FSDP2 on a device, where the fast rank runs a whole layer ahead: each all_gather takes it a
// layer's time, and it waits only for the difference.
TEST(OwnTime, PrefetchedGathersCountWhileTheStepsStreamWaitsForThem) {
  constexpr int kLayers = 32;
  constexpr int64_t kSlowNs = 11 * kMillisecond;
  SimulatedJob job(2);
  for (const int32_t number : {0, 1}) {
    SimulatedRank& rank = job[number];
    const int64_t layer_ns = number == 1 ? kSlowNs : 10 * kMillisecond;
    int64_t slot_ns = rank.now_ns;
    for (int step = 0; step < 60; ++step) {
      for (int layer = 0; layer < kLayers; ++layer, slot_ns += kSlowNs) {
        const auto op = rank.Enter({.op = Op::kAllGather, .flags = kOnDevice | kSideStream});
        const int64_t finish_ns = slot_ns + (number == 1 ? kMillisecond : kSlowNs);
        Mark(rank, EventKind::kReached, slot_ns, op);
        Mark(rank, EventKind::kFinished, finish_ns, op);
        Mark(rank, EventKind::kStreamWaitBegan, slot_ns + layer_ns);
        Mark(rank, EventKind::kStreamWaitEnded, slot_ns + kSlowNs);
      }
      EndStepOnDevice(rank, step, slot_ns);
    }
  }
  const Verdict verdict = job.Judge();
  ASSERT_EQ(Gist(verdict), "straggler/compute[1]");
  EXPECT_NEAR(verdict.findings[0].figures.at("slowdown"), 0.1, 0.001);
}

TEST(OwnTime, ALoaderCountsOnlyOnceTheDeviceHasRunDry) {
  for (const int64_t queued_ms : {50, 10}) {
    SimulatedJob job(1);
    SimulatedRank& rank = job[0];
    for (int step = 0; step < 60; ++step) {
      const int64_t began_ns = rank.now_ns;
      const uint32_t id = rank.Emit({.group = 1,
                                     .tag = static_cast<int32_t>(PhaseKind::kData),
                                     .kind = EventKind::kPhaseBegan});
      rank.now_ns += 30 * kMillisecond;
      rank.EndPhase();
      Mark(rank, EventKind::kPointReached, began_ns + queued_ms * kMillisecond, {0, id});
      rank.now_ns = began_ns + 100 * kMillisecond;
      EndStepOnDevice(rank, step, rank.now_ns);
    }
    const Verdict verdict = job.Judge();
    EXPECT_NEAR(verdict.profile->step.data, queued_ms == 10 ? 0.02 : 0, 1e-4);
    EXPECT_EQ(Gist(verdict), queued_ms == 10 ? "slowdown/data[]" : "");
  }
}

TEST(History, StaysBoundedAndKeepsTheSameStepsOnAllRanks) {
  SimulatedJob job(2);
  job.Train(100'000);
  const std::vector<StepSummary>& kept = job[0].Observe().summaries;
  EXPECT_LE(kept.size(), 3072);
  EXPECT_LT(kept.front().ordinal, 2000);
  EXPECT_TRUE(std::ranges::equal(kept, job[1].Observe().summaries, {}, &StepSummary::ordinal,
                                 &StepSummary::ordinal));
  EXPECT_LE(job[0].Observe().timing_logs.at(0).timings.size(), 192);
  EXPECT_LE(job[0].Observe().groups[0].operations.size(), 64);
}

TEST(OwnTime, AStepWithMoreOperationsThanAreKeptIsNotTimed) {
  for (const int operations : {20'000, 70'000}) {
    SimulatedRank rank(0, 1, 0);
    rank.EndStep();
    for (int i = 0; i < operations; ++i) rank.Run({}, kMillisecond);
    rank.EndStep();
    const StepSummary& step = rank.Observe().summaries.at(0);
    EXPECT_EQ(step.is_timed, operations == 20'000);
    EXPECT_NEAR(step.collective_wait, step.is_timed * 20, 0.1);
  }
}

}  // namespace
}  // namespace stepwatch
