#include <gmock/gmock.h>

#include "simulated_job.h"

namespace stepwatch {
namespace {

class Stops : public testing::Test {
 protected:
  Stops() { job.Train(20); }

  void TellAll(Stop::Cause cause, int32_t signal = 0) {
    for (SimulatedRank& rank : job) rank.Add(Stop{rank.now_ns, cause, signal, 19});
  }
  void HoldSigterm(int32_t rank) {
    job[rank].Add(Stop{job[rank].now_ns, Stop::Cause::kSignal, SIGTERM});
  }

  SimulatedJob job{3};
};

TEST_F(Stops, NoExitStatusIsADeathOnceTold) {
  TellAll(Stop::Cause::kRequest);
  for (SimulatedRank& rank : job) {
    rank.Add(Raised{.time_ns = rank.now_ns, .type = "SystemExit"});
    rank.Emit({.kind = EventKind::kLeft});
    rank.Add(Exit{rank.now_ns, true, 77});
  }
  job.Pass(60 * kSecond);
  const Verdict verdict = job.Judge();
  EXPECT_EQ(Gist(verdict), "preempted/request[]");
  EXPECT_EQ(verdict.findings.at(0).step, 19);
}

TEST_F(Stops, ASlowExitIsNoHang) {
  TellAll(Stop::Cause::kEviction);
  for (SimulatedRank& rank : job) rank.Emit({.kind = EventKind::kLeft});
  job[0].Finish();
  job.Pass(20 * kSecond);
  const Verdict verdict = job.Judge();
  EXPECT_EQ(Gist(verdict), "preempted/eviction[]");
  EXPECT_FALSE(verdict.end);
}

TEST_F(Stops, AFailedSaveIsStillADeath) {
  TellAll(Stop::Cause::kRequest);
  job[0].Finish();
  job[1].Add(Raised{job[1].now_ns, "CheckpointError", "no space left", {}, true});
  job[1].Add(Exit{job[1].now_ns, true, 1});
  job[2].DieOf(SIGKILL);
  EXPECT_EQ(Gist(job.Judge()), "rank_died/exception[1]; rank_died/killed[2]; preempted/request[]");
}

TEST_F(Stops, ASchedulerThatDoesNotWaitKillsNoCulprit) {
  TellAll(Stop::Cause::kSignal, SIGUSR1);
  job[0].Finish();
  job[1].DieOf(SIGKILL);
  job[2].Add(Exit{job[2].now_ns, true, 0, SIGUSR1});
  EXPECT_EQ(Gist(job.Judge()), "preempted/signal[]");
}

TEST_F(Stops, ASignalThatOneRankHeldInVainIsAPreemption) {
  HoldSigterm(2);
  job[2].DieOf(SIGTERM);
  job[0].FailIn(job[0].Enter());
  job[1].FailIn(job[1].Enter());
  EXPECT_EQ(Gist(job.Judge()), "preempted/signal[]");
}

TEST_F(Stops, HoldingTheSignalThatFollowsADeathExcusesNothing) {
  job[1].DieOf(SIGKILL);
  for (const int32_t rank : {0, 2}) {
    HoldSigterm(rank);
    job[rank].FailIn(job[rank].Enter());
  }
  EXPECT_EQ(Gist(job.Judge()), "rank_died/killed[1]");
}

TEST_F(Stops, ASignalThatTheJobOutlivedIsForgotten) {
  HoldSigterm(0);
  job[0].Add(Stop{.time_ns = job[0].now_ns});
  for (SimulatedRank& rank : job) rank.Finish();
  EXPECT_EQ(Gist(job.Judge()), "");
}

}  // namespace
}  // namespace stepwatch
