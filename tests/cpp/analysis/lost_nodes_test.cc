#include <gmock/gmock.h>

#include "simulated_job.h"

namespace stepwatch {
namespace {

// Three nodes of one rank each, with clocks that are far apart. Rank 0's judges.
class ThreeNodes : public testing::Test {
 protected:
  ThreeNodes() { job.Train(20); }

  void Witness(int32_t witness, const Ranks& absent, bool refused = false) {
    const int32_t others = witness == 0 ? 2 : 1;
    contacts.push_back({"n" + std::to_string(witness), witness == 0,
                        others - static_cast<int32_t>(absent.size())});
    for (const int32_t rank : absent) {
      const std::string name = "n" + std::to_string(rank);
      contacts.back().absent.push_back(
          {{name, name, "", {{{rank, 1, 1}}}}, job[witness].now_ns, 20 * kSecond, refused});
    }
  }
  void Block(const Ranks& ranks, int64_t seconds = 20) {
    for (const int32_t rank : ranks) {
      job[rank].Enter();
      job[rank].now_ns += seconds * kSecond;
    }
  }
  void Stop(int32_t rank) {
    job[rank].Add(Teardown{job[rank].now_ns, Teardown::Reason::kLauncherSawFailure});
    job[rank].Add(Exit{.time_ns = job[rank].now_ns, .status_known = true, .signal = SIGTERM});
  }
  Verdict Judge(const Ranks& without = {}) {
    Job observed = job.Observe();
    for (const int32_t rank : without) observed.by_rank[rank] = nullptr;
    observed.contacts = contacts;
    observed.launchers = launchers;
    return stepwatch::Judge(observed, Scope::kPresent);
  }

  SimulatedJob job{3};
  std::vector<Contacts> contacts;
  Launchers launchers = Launchers::kWatching;
};

TEST_F(ThreeNodes, ASilentNodeIsNamedAndOnlyATimeoutEndsTheJob) {
  Witness(0, {2});
  Block({0, 1});
  const Verdict verdict = Judge();
  EXPECT_EQ(Gist(verdict), "node_lost/vanished[2]");
  EXPECT_THAT(verdict.findings[0].hosts, testing::ElementsAre("n2"));
  EXPECT_THAT(verdict.findings[0].waiting, testing::HasSubstr("ranks 0-1 in all_reduce"));
  EXPECT_FALSE(verdict.end);
  job.limits.hang_timeout_ns = 15 * kSecond;
  EXPECT_EQ(Judge().end, Teardown::Reason::kHangTimeout);
}

TEST_F(ThreeNodes, ALostMonitorIsNoLostNodeAndItsRanksAreNeverBlamedOrEnded) {
  job.limits.hang_timeout_ns = 15 * kSecond;
  Witness(0, {2});
  contacts[0].absent[0].went_on = true;
  EXPECT_EQ(Gist(Judge()), "");
  Block({0, 1});
  EXPECT_EQ(Gist(Judge()), "rank_stalled/unknown[]");
  EXPECT_FALSE(Judge().end);
}

TEST_F(ThreeNodes, AHangKeepsItsCulpritIfANodeIsLostLater) {
  Block({0, 2});
  job[1].now_ns += 20 * kSecond;
  Witness(0, {2});
  EXPECT_EQ(Gist(Judge()), "rank_stalled/unknown[1]; node_lost/vanished[2]");
  job.limits.hang_timeout_ns = 60 * kSecond;
  for (const int32_t rank : {0, 1}) job[rank].now_ns += 50 * kSecond;
  EXPECT_EQ(Judge().end, Teardown::Reason::kHangTimeout);
}

TEST_F(ThreeNodes, LongWorkBeforeTheNextCollectiveDoesNotHideADeadNode) {
  Witness(0, {2});
  for (const int32_t rank : {0, 1}) job[rank].now_ns += 12 * kSecond;
  Block({0, 1}, 60);
  EXPECT_EQ(Gist(Judge()), "node_lost/vanished[2]");
}

TEST_F(ThreeNodes, AJudgeThatStillHearsAFewDoesNotBlameTheMany) {
  Witness(0, {1, 2});
  contacts[0].heard = 1;
  Block({0});
  EXPECT_EQ(Gist(Judge()), "node_lost/unknown[]");
}

TEST_F(ThreeNodes, ACutBlamesTheSideThatIsAlone) {
  Witness(0, {2});
  Witness(1, {});
  Witness(2, {0});
  Block({0, 1, 2});
  EXPECT_EQ(Gist(Judge()), "node_lost/network[2]");
}

TEST_F(ThreeNodes, TheJudgeItselfMayBeCutOff) {
  Witness(0, {1, 2});
  Witness(1, {0});
  Witness(2, {0});
  Block({0, 1, 2});
  EXPECT_EQ(Gist(Judge()), "node_lost/network[0]");
  contacts.resize(1);
  EXPECT_EQ(Gist(Judge()), "node_lost/unknown[]");
}

TEST_F(ThreeNodes, OneFollowerAloneBlamesTheJudgeOnlyIfItsHostRefused) {
  Witness(2, {0});
  Block({2});
  EXPECT_EQ(Gist(Judge({0, 1})), "node_lost/unknown[]");
  EXPECT_THAT(Judge({0, 1}).findings[0].suspects, testing::ElementsAre(0, 2));
  contacts[0].absent[0].refused = true;
  EXPECT_EQ(Gist(Judge({0, 1})), "node_lost/vanished[0]");
}

TEST_F(ThreeNodes, ANodeWhoseRankIsKnownToHaveDiedIsNotLost) {
  job[2].DieOf(SIGSEGV);
  Witness(0, {2});
  Block({0, 1});
  EXPECT_EQ(Gist(Judge()), "rank_died/crash[2]");
  EXPECT_EQ(Judge().end, Teardown::Reason::kDeadlock);
}

TEST_F(ThreeNodes, ANodeThatFinishedEarlyDoesNotHideTheOthersWait) {
  job[2].Finish();
  Block({0, 1});
  EXPECT_EQ(Judge().findings.at(0).kind, "collective_mismatch");
  EXPECT_EQ(Judge().end, Teardown::Reason::kDeadlock);
}

TEST_F(ThreeNodes, RanksBlockedOnANodeWhoseLauncherGaveUpAreEndedSoon) {
  job[2].DieOf(SIGKILL);
  Stop(1);
  launchers = Launchers::kGivenUp;
  Block({0}, 1);
  EXPECT_FALSE(Judge().end);
  job[0].now_ns += 3 * kSecond;
  EXPECT_EQ(Judge().end, Teardown::Reason::kDeadlock);
  EXPECT_EQ(Gist(Judge()), "rank_died/killed[2]");
}

TEST_F(ThreeNodes, ARankAtWorkOfItsOwnOutlivesAnotherNodesFailureUnlessThatOneRestarts) {
  job[1].Enter();
  job[2].DieOf(SIGKILL);
  Stop(1);
  job[0].now_ns += 600 * kSecond;
  launchers = Launchers::kGivenUp;
  EXPECT_FALSE(Judge().end);
  launchers = Launchers::kRestarting;
  EXPECT_EQ(Judge().end, Teardown::Reason::kLauncherSawFailure);
}

}  // namespace
}  // namespace stepwatch
