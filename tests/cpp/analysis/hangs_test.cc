#include <gmock/gmock.h>

#include <random>

#include "simulated_job.h"

namespace stepwatch {
namespace {

using Reason = Teardown::Reason;
using testing::HasSubstr;

// Every rank but `absent` enters the next all_reduce.
SimulatedJob WaitingFor(int32_t absent, int32_t size = 4) {
  SimulatedJob job(size);
  job.Train(20);
  for (int32_t rank = 0; rank < size; ++rank) {
    if (rank != absent) job[rank].Enter();
  }
  return job;
}

TEST(Silence, DrawsAWarningOnlyPastTheLimitAndEndsNothing) {
  SimulatedJob job = WaitingFor(2);
  EXPECT_EQ(Gist(job.JudgeAfter(9)), "");
  const Verdict verdict = job.JudgeAfter(3600);
  ASSERT_EQ(Gist(verdict), "rank_stalled/unknown[2]");
  EXPECT_FALSE(verdict.findings[0].critical);
  EXPECT_EQ(verdict.findings[0].step, 20);
  EXPECT_EQ(verdict.findings[0].waiting,
            "ranks 0-1, 3 in all_reduce #21 of group default (train.py:10)");
  EXPECT_FALSE(verdict.end);
}

TEST(Silence, LimitFollowsSlowStepsAndEarlierPauses) {
  SimulatedJob slow(2);
  for (int step = 0; step < 5; ++step) {
    slow.Pass(5 * kSecond);
    slow.Train(1);
  }
  slow[0].Enter();
  EXPECT_EQ(Gist(slow.JudgeAfter(45)), "");
  EXPECT_EQ(Gist(slow.JudgeAfter(10)), "rank_stalled/unknown[1]");

  SimulatedJob paused(2);
  paused.Train(20);
  paused.Pass(60 * kSecond);
  paused.Train(20);
  paused[0].Enter();
  EXPECT_EQ(Gist(paused.JudgeAfter(80)), "");
  EXPECT_EQ(Gist(paused.JudgeAfter(20)), "rank_stalled/unknown[1]");
}

TEST(Silence, ASlowStartDoesNotRaiseTheLimit) {
  SimulatedJob job(2);
  job.limits.hang_timeout_ns = 20 * kSecond;
  const Verdict compiling = job.JudgeAfter(600);
  EXPECT_EQ(Gist(compiling), "");
  EXPECT_FALSE(compiling.end);
  job.Train(20);
  job[0].Enter();
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "rank_stalled/unknown[1]");
}

TEST(Timeouts, EndTheJobUnlessAPhaseAllowsLongerOrBytesFlow) {
  SimulatedJob job = WaitingFor(0);
  job.limits.hang_timeout_ns = 20 * kSecond;
  job[0].BeginPhase(PhaseKind::kUser, 100 * kSecond);
  const Verdict allowed = job.JudgeAfter(99);
  EXPECT_EQ(Gist(allowed), "");
  EXPECT_FALSE(allowed.end);
  job[0].wrote_ns = job[0].now_ns;
  EXPECT_FALSE(job.JudgeAfter(19).end);
  const Verdict expired = job.JudgeAfter(2);
  EXPECT_EQ(expired.end, Reason::kHangTimeout);
  EXPECT_TRUE(expired.findings.at(0).critical);
}

TEST(Timeouts, AMonitorThatSeesOnlyItsNodeNamesNobodyElseAndEndsNothing) {
  SimulatedJob simulated = WaitingFor(3);
  simulated.limits.hang_timeout_ns = 20 * kSecond;
  simulated.Pass(60 * kSecond);
  Job job = simulated.Observe();
  job.by_rank[2] = job.by_rank[3] = nullptr;
  job.has_other_nodes = true;
  const Verdict verdict = Judge(job, Scope::kPresent);
  ASSERT_EQ(Gist(verdict), "rank_stalled/unknown[]");
  EXPECT_EQ(verdict.findings[0].suspects, Ranks({2, 3}));
  EXPECT_FALSE(verdict.end);
}

TEST(Stalls, AllRanksAlikeIsNoRanksFault) {
  SimulatedJob job(3);
  job.Train(20);
  for (SimulatedRank& rank : job) rank.BeginPhase(PhaseKind::kData);
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "rank_stalled/data[]");
}

TEST(Stalls, ARankFrozenInsideTheCollectiveIsTheCulprit) {
  SimulatedJob job = WaitingFor(-1);
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "collective_stuck/stuck[]");
  job[1].Add(Sample{.time_ns = job[1].now_ns, .process = {.state = 'T'}});
  EXPECT_EQ(Gist(job.Judge()), "rank_stalled/frozen[1]");
}

TEST(Stalls, LostEventsMakeASuspectAndNeverACulprit) {
  SimulatedJob job = WaitingFor(2);
  job[2].Lose(5);
  const Verdict verdict = job.JudgeAfter(11);
  ASSERT_EQ(Gist(verdict), "rank_stalled/unknown[]");
  EXPECT_EQ(verdict.findings[0].suspects, Ranks({2}));
}

TEST(Stalls, ALatecomerThatFailsTooIsStillTheCulprit) {
  SimulatedJob job(3);
  job.Train(20);
  const SimulatedRank::Ref ops[] = {job[0].Enter(), job[1].Enter()};
  job.Pass(5 * kSecond);
  job[0].FailIn(ops[0], kTimedOut);
  job[1].FailIn(ops[1], kTimedOut);
  job[2].FailIn(job[2].Enter());
  EXPECT_EQ(Gist(job.Judge()), "rank_stalled/unknown[2]");
}

// Any one rank of a tensor x data parallel grid, however far the others got.
TEST(Stalls, TheRootIsFoundThroughAnyNumberOfGroups) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int32_t width = 2 + static_cast<int32_t>(random() % 4);
    const int32_t height = 2 + static_cast<int32_t>(random() % 4);
    const auto culprit = static_cast<int32_t>(random() % (static_cast<size_t>(width) * height));
    SimulatedJob job(width * height);
    job.Train(3);
    for (int32_t rank = 0; rank < width * height; ++rank) {
      std::vector<int32_t> row(width);
      std::iota(row.begin(), row.end(), rank - rank % width);
      std::vector<int32_t> column;
      for (int32_t other = rank % width; other < width * height; other += width) {
        column.push_back(other);
      }
      const uint32_t tp = job[rank].AddGroup("tp", row);
      const uint32_t dp = job[rank].AddGroup("dp", column);
      if (rank == culprit) continue;
      if (rank / width != culprit / width) job[rank].Run({.group = tp});
      job[rank].Enter({.group = rank / width == culprit / width ? tp : dp});
    }
    const Verdict verdict = job.JudgeAfter(11);
    ASSERT_EQ(Gist(verdict), "rank_stalled/unknown[" + std::to_string(culprit) + "]");
    ASSERT_FALSE(verdict.end);
  }
}

TEST(Rendezvous, NamesRanksThatAreLateOrHaveNoRecord) {
  SimulatedJob simulated(4);
  simulated[0].Enter({.op = Op::kJoin});
  simulated[3].Enter({.op = Op::kJoin});
  simulated.Pass(11 * kSecond);
  Job job = simulated.Observe();
  job.by_rank[2] = nullptr;
  const Verdict verdict = Judge(job, Scope::kPresent);
  EXPECT_EQ(Gist(verdict), "rendezvous_hang/unknown[1,2]");
  EXPECT_FALSE(verdict.end);
}

TEST(Deadlock, WaitingOnADeadMemberEndsTheJobUnlessASurvivorIsSaving) {
  SimulatedJob job(3);
  job.Train(20);
  job[0].Enter();
  job[1].DieOf(SIGKILL);
  EXPECT_FALSE(job.JudgeAfter(5).end);
  EXPECT_EQ(job.JudgeAfter(6).end, Reason::kDeadlock);
  job[2].BeginPhase(PhaseKind::kCheckpoint);
  EXPECT_FALSE(job.JudgeAfter(600).end);
}

TEST(Deadlock, APostedReceiveIsNotAWait) {
  SimulatedJob job(2);
  job.Train(20);
  job[0].Enter({.op = Op::kRecv, .peer = 1, .flags = kAsync | kFinishIsBound});
  job[1].Enter();
  const Verdict verdict = job.JudgeAfter(60);
  EXPECT_EQ(Gist(verdict), "rank_stalled/unknown[0]");
  EXPECT_FALSE(verdict.end);
}

TEST(Deadlock, ACycleThroughWorkThatNobodyWaitsForOnlyWarns) {
  SimulatedJob job(2);
  job.Train(20);
  const uint32_t other = job[0].AddGroup("other", {0, 1});
  job[1].AddGroup("other", {0, 1});
  const SimulatedRank::Ref op = job[0].Enter({.group = other, .flags = kAsync});
  job[1].Enter();
  EXPECT_FALSE(job.JudgeAfter(60).end);
  job[0].Add(Sample{.time_ns = job[0].now_ns, .process = {.state = 'R'}});
  EXPECT_EQ(Gist(job.Judge()), "rank_stalled/cpu[0]");
  job[0].FollowUp(EventKind::kWaitBegan, op);
  EXPECT_EQ(job.JudgeAfter(600).end, Reason::kDeadlock);
}

TEST(Deadlock, AGroupWithCapturedOperationsOnlyWarns) {
  SimulatedJob job(2);
  job.Train(20);
  job[0].Emit({.group = kWorld,
               .kind = EventKind::kEnqueued,
               .op = Op::kAllReduce,
               .flags = kOnDevice | kCaptured});
  job[0].Enter();
  job[1].Enter({.op = Op::kBarrier});
  const Verdict verdict = job.JudgeAfter(60);
  EXPECT_THAT(Gist(verdict), HasSubstr("collective_mismatch"));
  EXPECT_FALSE(verdict.end);
}

TEST(Deadlock, ACycleThroughABackgroundThreadOnlyWarns) {
  SimulatedJob job(2);
  job.Train(20);
  const uint32_t saving = job[0].AddGroup("saving", {0, 1});
  job[1].AddGroup("saving", {0, 1});
  job[0].Enter();
  job[1].Enter({.group = saving, .flags = kBackground});
  EXPECT_FALSE(job.JudgeAfter(60).end);
  job[1].BeginPhase(PhaseKind::kData);
  EXPECT_EQ(Gist(job.Judge()), "rank_stalled/data[1]");
}

TEST(Deadlock, AGroupThatMembersKnowByDifferentNamesIsNoCycle) {
  SimulatedJob job(2);
  for (const int32_t rank : {0, 1}) {
    const uint32_t group = job[rank].AddGroup(rank == 0 ? "one" : "other", {0, 1});
    job[rank].Run({.group = group});
    job[rank].Enter({.group = group});
  }
  const Verdict verdict = job.JudgeAfter(60);
  EXPECT_EQ(Gist(verdict), "rank_stalled/unknown[]");
  EXPECT_FALSE(verdict.end);
}

TEST(Deadlock, AReceiveFromAnyRankDoesNotMakeLaterMessagesMismatch) {
  SimulatedJob job(2);
  job[0].Run({.op = Op::kSend, .bytes = 999, .peer = 1});
  job[1].Run({.op = Op::kRecv, .bytes = 999});
  job[1].BlockIn(Op::kRecv, 0);
  const Verdict verdict = job.JudgeAfter(60);
  EXPECT_EQ(Gist(verdict), "rank_stalled/unknown[0]");
  EXPECT_FALSE(verdict.end);
}

TEST(Device, AStageThatPostedAReceiveAndThenStalledIsNoCycle) {
  SimulatedJob job(2);
  job.Train(20);
  for (const int32_t rank : {0, 1}) {
    job[rank].Run({.op = Op::kRecv, .peer = 1 - rank});
    const SimulatedRank::Ref op =
        job[rank].Enter({.op = Op::kRecv, .peer = 1 - rank, .flags = kOnDevice | kAsync});
    job[rank].FollowUp(EventKind::kReached, op);
    if (rank == 0) job[rank].FollowUp(EventKind::kWaitBegan, op);
  }
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "rank_stalled/unknown[1]");
}

TEST(Device, EnqueuedIsNotReached) {
  SimulatedJob job(2);
  job.Train(20);
  job[0].FollowUp(EventKind::kReached, job[0].Enter({.flags = kOnDevice}));
  for (SimulatedRank& rank : job) {
    rank.Enter({.flags = kOnDevice});
    rank.BeginPhase(PhaseKind::kData);  // where the hosts happen to be
  }
  EXPECT_EQ(Gist(job.JudgeAfter(11)), "rank_stalled/device[1]");

  job[1].poller_seen_ns = job[1].now_ns - 10 * kSecond;
  const Verdict stale = job.Judge();
  ASSERT_EQ(Gist(stale), "rank_stalled/unknown[]");
  EXPECT_EQ(stale.findings[0].suspects, Ranks({1}));
}

TEST(Recovery, AFailureThatTheScriptGetsOverLeavesNoFinding) {
  SimulatedJob job(2);
  job.Train(20);
  for (SimulatedRank& rank : job) rank.FollowUp(EventKind::kFailed, rank.Enter(), kTimedOut);
  job.Train(5);
  for (SimulatedRank& rank : job) rank.Finish();
  EXPECT_EQ(Gist(job.Judge()), "");
}

TEST(Hangs, AJobThatHasFinishedIsGivenTimeToExit) {
  SimulatedJob job(2);
  job.limits.hang_timeout_ns = 3 * kSecond;
  job.Train(5);
  job[0].Finish();
  job[1].Emit({.kind = EventKind::kLeft});
  const Verdict exiting = job.JudgeAfter(20);
  EXPECT_EQ(Gist(exiting), "");
  EXPECT_FALSE(exiting.end);
  EXPECT_EQ(job.JudgeAfter(20).end, Teardown::Reason::kHangTimeout);
}

}  // namespace
}  // namespace stepwatch
