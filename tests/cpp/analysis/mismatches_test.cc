#include <gmock/gmock.h>

#include <random>

#include "simulated_job.h"

namespace stepwatch {
namespace {

using testing::Contains;
using testing::HasSubstr;

TEST(Mismatch, TheMinorityIsToBlameEvenIfAnInnocentRankAborts) {
  SimulatedJob job(3);
  job.Train(20);
  job[0].Enter();
  job[0].DieOf(SIGABRT);
  job[1].FailIn(job[1].Enter({.bytes = 64}));
  job[2].FailIn(job[2].Enter());
  EXPECT_EQ(Gist(job.Judge()), "collective_mismatch/size[1]");
}

TEST(Mismatch, BetweenTwoRanksTheUnfamiliarSizeIsToBlame) {
  SimulatedJob job(2);
  job.Train(20);
  job[0].Enter({.bytes = 64});
  job[1].Enter();
  const Verdict verdict = job.JudgeAfter(11);
  EXPECT_EQ(Gist(verdict), "collective_mismatch/size[0]");
  EXPECT_EQ(verdict.end, Teardown::Reason::kDeadlock);
}

// Rank 1 leaves out the barrier that ends every fifth step, at its `nth` turn.
Verdict SkipPeriodicBarrier(int nth) {
  SimulatedJob job(2);
  for (int turn = 1; turn <= nth; ++turn) {
    job.Train(4);
    for (SimulatedRank& rank : job) {
      if (turn < nth) rank.Run({.op = Op::kBarrier, .line = 30});
    }
    if (turn < nth) job.Train(1);
  }
  job[0].Enter({.op = Op::kBarrier, .line = 30});
  job[1].Enter();
  return job.JudgeAfter(11);
}

TEST(Mismatch, SkippingAPeriodicCallBreaksAHabitOnceThePeriodIsKnown) {
  EXPECT_EQ(Gist(SkipPeriodicBarrier(4)), "collective_mismatch/operation[1]");
  const Verdict first_time = SkipPeriodicBarrier(1);
  ASSERT_EQ(Gist(first_time), "collective_mismatch/operation[0]");
  EXPECT_EQ(first_time.findings[0].suspects, Ranks({1}));
}

TEST(Mismatch, WithNothingToGoByBothAreNamedAndItSaysSo) {
  SimulatedJob job(2);
  job[0].Enter();
  job[1].Enter({.op = Op::kBarrier});
  const Verdict verdict = job.JudgeAfter(11);
  ASSERT_EQ(Gist(verdict), "collective_mismatch/operation[0,1]");
  EXPECT_THAT(verdict.findings[0].evidence, Contains(HasSubstr("no majority")));
}

TEST(Mismatch, TypesDifferEvenWhereTheTensorsAreEmpty) {
  SimulatedJob job(3);
  for (const int32_t rank : {0, 1, 2}) {
    job[rank].Emit({.seq = 1,
                    .group = kWorld,
                    .kind = EventKind::kEnqueued,
                    .op = Op::kAllReduce,
                    .dtype = rank == 1});
  }
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "collective_mismatch/dtype[1]");
}

TEST(Mismatch, OtherCallSitesAndUnevenAllToAllAreLegal) {
  SimulatedJob job(3);
  job.Train(20);
  job[0].Enter({.op = Op::kAllToAll, .bytes = 8, .line = 30});
  job[1].Enter({.op = Op::kAllToAll, .bytes = 99, .line = 40});
  const Verdict verdict = job.JudgeAfter(60);
  EXPECT_EQ(Gist(verdict), "rank_stalled/unknown[2]");
  EXPECT_FALSE(verdict.end);
}

TEST(Mismatch, DifferentTagsAreACycle) {
  SimulatedJob job(2);
  job[0].BlockIn(Op::kSend, 1, 7);
  job[1].BlockIn(Op::kRecv, 0, 8);
  const Verdict verdict = job.JudgeAfter(11);
  ASSERT_THAT(Gist(verdict), HasSubstr("collective_mismatch/cycle"));
  EXPECT_THAT(verdict.findings[0].evidence, Contains(HasSubstr("with tag 8")));
}

TEST(Mismatch, BystandersOfACycleAreNotBlamed) {
  SimulatedJob job(4);
  job.Train(20);
  job[1].BlockIn(Op::kSend, 2);
  job[2].BlockIn(Op::kSend, 1);
  job[0].Enter();
  job[3].Enter();
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "collective_mismatch/cycle[1,2]");
}

// One rank adds or skips a collective that looks like all the others, so they pair up wrongly
// until the end of the job, with or without a last barrier.
TEST(Mismatch, ASlipIsTracedBackToItsRankAndStep) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 400; ++trial) {
    const int32_t size = 2 + static_cast<int32_t>(random() % 4);
    const auto culprit = static_cast<int32_t>(random() % size);
    const int per_step = 1 + static_cast<int>(random() % 50);
    const int steps = 10 + static_cast<int>(random() % 30);
    const int slip_step = 3 + static_cast<int>(random() % (steps - 3));
    const int slip = random() % 2 == 0 ? 1 : -1;
    const bool ends_in_barrier = random() % 2 == 0;
    const int paired = steps * per_step + std::min(slip, 0);

    SimulatedJob job(size);
    for (int32_t number = 0; number < size; ++number) {
      SimulatedRank& rank = job[number];
      int issued = 0;
      for (int step = 0; step < steps && issued <= paired; ++step) {
        const int count = per_step + (number == culprit && step == slip_step ? slip : 0);
        for (int i = 0; i < count && issued <= paired; ++i) {
          issued++ < paired ? rank.Run() : void(rank.Enter());
        }
        if (issued <= paired) rank.EndStep();
      }
      if (issued <= paired) {
        ends_in_barrier ? void(rank.Enter({.op = Op::kBarrier, .line = 50})) : rank.Finish();
      }
    }
    const Verdict verdict = job.JudgeAfter(11);
    SCOPED_TRACE(testing::Message() << "trial " << trial << ": " << Gist(verdict));
    ASSERT_EQ(verdict.findings.size(), 1);
    EXPECT_EQ(verdict.findings[0].kind, "collective_mismatch");
    EXPECT_EQ(verdict.findings[0].ranks, Ranks({culprit}));
    EXPECT_EQ(verdict.findings[0].step, slip_step);
  }
}

}  // namespace
}  // namespace stepwatch
