#include <gmock/gmock.h>

#include "simulated_job.h"

namespace stepwatch {
namespace {

using Reason = Teardown::Reason;

class Fates : public testing::Test {
 protected:
  Fates() { job.Train(20); }
  SimulatedJob job{3};
};

TEST_F(Fates, VictimsAndSlowRanksAreNotBlamedForADeath) {
  job[1].DieOf(SIGKILL);
  job[0].FailIn(job[0].Enter());
  job[2].Add(Teardown{job[2].now_ns, Reason::kLauncherSawFailure});
  job[2].DieOf(SIGTERM);
  EXPECT_EQ(Gist(job.Judge()), "rank_died/killed[1]");
}

TEST_F(Fates, AFrozenRankIsNamedBesideADeath) {
  job[1].Add(Sample{.time_ns = job[1].now_ns, .process = {.state = 'T'}});
  job[2].DieOf(SIGSEGV);
  EXPECT_EQ(Gist(job.Judge()), "rank_stalled/frozen[1]; rank_died/crash[2]");
}

TEST_F(Fates, AnOomKillIsNamed) {
  job[1].Add(Exit{job[1].now_ns, true, 0, SIGKILL, true});
  EXPECT_EQ(Gist(job.Judge()), "rank_died/oom[1]");
}

TEST_F(Fates, ARankThatVanishesWithNoStatusHasDied) {
  job[1].Add(Exit{.time_ns = job[1].now_ns});
  EXPECT_EQ(Gist(job.Judge()), "rank_died/vanished[1]");
}

TEST_F(Fates, TheWatchdogsAbortsLeaveTheBlameWhereItWas) {
  job[0].Enter();
  job[2].Enter();
  job.Pass(5 * kSecond);
  job[0].DieOf(SIGABRT);
  job[2].DieOf(SIGABRT);
  EXPECT_EQ(Gist(job.Judge()), "rank_stalled/unknown[1]");
}

TEST_F(Fates, KillingAHungJobKeepsTheCulprit) {
  job[0].Enter();
  job[2].Enter();
  job.Pass(60 * kSecond);
  for (SimulatedRank& rank : job) rank.DieOf(SIGKILL);
  const Verdict verdict = job.Judge();
  EXPECT_EQ(Gist(verdict), "rank_stalled/unknown[1]; preempted/signal[]");
  EXPECT_TRUE(verdict.findings.at(0).critical);
}

TEST_F(Fates, ASigtermToAllIsAPreemptionThoughSomeFailFirst) {
  job[0].DieOf(SIGTERM);
  job[1].FollowUp(EventKind::kFailed, job[1].Enter());
  job[1].DieOf(SIGTERM);
  job[2].DieOf(SIGTERM);
  EXPECT_EQ(Gist(job.Judge()), "preempted/signal[]");
}

TEST_F(Fates, ASigtermToOneRankIsADeath) {
  job[2].DieOf(SIGTERM);
  job[0].FailIn(job[0].Enter());
  job[1].FailIn(job[1].Enter());
  EXPECT_EQ(Gist(job.Judge()), "rank_died/killed[2]");
}

TEST_F(Fates, AnExceptionThatWasHandledIsNoDeath) {
  for (SimulatedRank& rank : job) {
    rank.Add(Raised{.time_ns = rank.now_ns, .type = "EarlyStop"});
    rank.Finish();
  }
  EXPECT_EQ(Gist(job.Judge()), "");
}

TEST_F(Fates, TheSameErrorOnSeveralRanksIsOneFinding) {
  for (const int32_t rank : {0, 2}) {
    job[rank].Add(Raised{job[rank].now_ns, "KeyError", "x", {{"/job/a.py", "f", 3}}, true});
  }
  EXPECT_EQ(Gist(job.Judge()), "rank_died/exception[0,2]");
}

TEST_F(Fates, ARefusedCallIsTheCallersOwnError) {
  job[1].FollowUp(EventKind::kRejected, job[1].Enter({.op = Op::kBroadcast}));
  job[1].Add(Raised{job[1].now_ns, "RuntimeError", "invalid root rank", {}, true});
  job[0].FailIn(job[0].Enter());
  EXPECT_EQ(Gist(job.Judge()), "rank_died/exception[1]");
}

TEST_F(Fates, AnErrorInOneRanksCollectiveAloneIsItsOwn) {
  job[1].FailIn(job[1].Enter());
  for (const int32_t rank : {0, 2}) {
    job[rank].Enter();
    job[rank].Add(Teardown{job[rank].now_ns, Reason::kLauncherSawFailure});
  }
  EXPECT_EQ(Gist(job.Judge()), "rank_died/exception[1]");
}

TEST_F(Fates, AMessageThatWasNeverWaitedForExcusesNoDeath) {
  job[1].Enter({.op = Op::kSend, .peer = 0, .flags = kAsync | kFinishIsBound});
  job.Pass(5 * kSecond);
  job[1].DieOf(SIGABRT);
  EXPECT_EQ(Gist(job.Judge()), "rank_died/crash[1]");
}

TEST_F(Fates, ABrokenConnectionAmongLiveRanksBlamesNone) {
  for (SimulatedRank& rank : job) rank.FailIn(rank.Enter());
  EXPECT_EQ(Gist(job.Judge()), "collective_stuck/failed[]");
}

}  // namespace
}  // namespace stepwatch
