#include "watch/bulletins.h"

#include <gmock/gmock.h>

#include <random>

#include "simulated_training.h"
#include "watch/other_nodes.h"

namespace stepwatch {
namespace {

std::string EncodingOf(const Digest& digest) {
  std::string bytes;
  Encoder(bytes).Put(digest);
  return bytes;
}

// Nodes of two ranks each, of which the first judges.
class ReportingNodes {
 public:
  explicit ReportingNodes(int32_t size) : training(size, 2), writers(size / 2), size_(size) {}

  std::string Write(int32_t node, Detail detail, const NodeState& state = {}) {
    const Digest* ranks[] = {&training.job[2 * node].Observe(),
                             &training.job[2 * node + 1].Observe()};
    return writers[node].Write(ranks, detail, state);
  }
  size_t Report(int32_t node, Detail detail = Detail::kAll, const NodeState& state = {}) {
    const std::string bytes = Write(node, detail, state);
    others.Receive(bytes, size_, 2, now_ns);
    return bytes.size();
  }
  Job AsJudged() {
    Job job = JobOf({&training.job[0].Observe(), &training.job[1].Observe()}, {});
    others.AddTo(job);
    return job;
  }
  void Train(int steps, int32_t slow_rank = -1) {
    training.Run(steps, [&](Script& script) {
      script.Compute(script.rank == slow_rank ? 130 : 100);
      script.Meet();
      script.Meet({.op = Op::kAllGather, .bytes = 1 << 20, .line = 11 + script.step % 3});
    });
  }

  SimulatedTraining training;
  std::vector<BulletinWriter> writers;
  OtherNodes others;
  int64_t now_ns = 0;

 private:
  int32_t size_;
};

TEST(Bulletins, ACopyEqualsItsOriginalHoweverTheNewsIsBatchedOrLost) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    ReportingNodes nodes(4);
    for (int round = 0; round < 40; ++round) {
      nodes.Train(static_cast<int>(random() % 3));
      nodes.training.job[2].Add(CpuDelays{.queued_ns = round * kMillisecond});
      if (random() % 8 == 0) {
        nodes.Write(1, Detail::kAll);
        nodes.writers[1].StartOver();
      }
      nodes.Report(1, random() % 2 == 0 ? Detail::kAll : Detail::kPulse);
    }
    nodes.Report(1);
    for (const int32_t rank : {2, 3}) {
      EXPECT_EQ(EncodingOf(*nodes.AsJudged().Find(rank)),
                EncodingOf(nodes.training.job[rank].Observe()))
          << "seed " << seed;
    }
  }
}

TEST(Bulletins, NeitherTheyNorTheCopiesGrowWithTheRun) {
  ReportingNodes nodes(4);
  std::vector<size_t> sizes;
  for (int round = 0; round < 100; ++round) {
    nodes.Train(64);
    sizes.push_back(nodes.Report(1));
  }
  EXPECT_LT(sizes.back(), sizes[5] * 11 / 10);
  EXPECT_LE(nodes.AsJudged().Find(2)->summaries.size(), 3 * 1024);
  nodes.Train(1);
  EXPECT_LT(nodes.Report(1, Detail::kPulse), 300);
}

TEST(Bulletins, NodesThatLagBehindByDifferentAmountsMakeNoOtherRankLookSlow) {
  for (const int32_t slow_rank : {-1, 1, 4}) {
    ReportingNodes nodes(6);
    for (int round = 1; round <= 24; ++round) {
      nodes.Train(10, slow_rank);
      if (round % 2 == 0) nodes.Report(1);
      if (round % 7 == 1) nodes.Report(2);
      if (round < 8) continue;
      EXPECT_EQ(Gist(Judge(nodes.AsJudged(), Scope::kPresent)),
                slow_rank < 0 ? "" : "straggler/compute[" + std::to_string(slow_rank) + "]");
    }
  }
}

TEST(Bulletins, APulseShowsThatACopyIsBehind) {
  ReportingNodes nodes(4);
  nodes.Report(1);
  EXPECT_TRUE(nodes.others.AreUpToDate());
  nodes.Train(1);
  nodes.Report(1, Detail::kPulse);
  EXPECT_FALSE(nodes.others.AreUpToDate());
  nodes.Report(1);
  EXPECT_TRUE(nodes.others.AreUpToDate());
  nodes.others.Listen(2 * kSecond, 1);
  EXPECT_FALSE(nodes.others.AreUpToDate());
}

TEST(Bulletins, OneThatWouldBeTooLargeForTheStoreComesInPartsAndClaimsNothingUntilTheLast) {
  ReportingNodes nodes(4);
  for (const int32_t rank : {2, 3}) nodes.training.job[rank].Add(Role{std::string(4 << 20, 'x')});
  EXPECT_LT(nodes.Report(1, Detail::kAll, {.orders_done = 1}), 8 << 20);
  EXPECT_FALSE(nodes.others.HaveDone(1));
  nodes.Report(1, Detail::kAll, {.orders_done = 1});
  EXPECT_TRUE(nodes.others.HaveDone(1));
  EXPECT_EQ(nodes.others.CountRanks(), 2);
}

TEST(Bulletins, ANodeIsAbsentOnceUnheardUnlessItSaidGoodbye) {
  ReportingNodes nodes(6);
  nodes.Report(1);
  nodes.Report(2, Detail::kAll, {.has_left = true});
  nodes.others.Listen(4 * kSecond, 0);
  EXPECT_EQ(nodes.others.Testify(false).absent.size(), 0);
  nodes.others.Listen(6 * kSecond, 0);
  const Contacts contacts = nodes.others.Testify(false);
  ASSERT_EQ(contacts.absent.size(), 1);
  EXPECT_THAT(contacts.absent[0].name.ranks.List(), testing::ElementsAre(2, 3));
  EXPECT_TRUE(nodes.others.HaveDone(1));
}

TEST(Bulletins, OnlyStepsAfterANodeIsLateShowThatTheJobWentOnWithoutIt) {
  ReportingNodes nodes(4);
  nodes.Report(1);
  nodes.others.Listen(2 * kSecond, 40);
  nodes.others.Listen(600 * kSecond, 42);
  EXPECT_FALSE(nodes.others.Testify(false).absent.at(0).went_on);
  nodes.others.Listen(601 * kSecond, 43);
  EXPECT_TRUE(nodes.others.Testify(false).absent.at(0).went_on);
}

TEST(Bulletins, RanksThatVanishOnTheirWayOutHaveExitedUnlessTheyAreHeardAgain) {
  for (const bool was_signalled : {false, true}) {
    ReportingNodes nodes(4);
    nodes.Train(20);
    for (const int32_t rank : {2, 3}) {
      SimulatedRank& leaving = nodes.training.job[rank];
      leaving.Emit(
          {.value = SIGTERM, .kind = was_signalled ? EventKind::kSignal : EventKind::kLeft});
    }
    nodes.Report(1, Detail::kAll, {.has_left = !was_signalled});
    for (const int32_t rank : {0, 1}) {
      nodes.training.job[rank].Enter();
      nodes.training.job[rank].now_ns += 20 * kSecond;
    }
    nodes.others.Listen(20 * kSecond, 20);
    EXPECT_EQ(Judge(nodes.AsJudged(), Scope::kPresent).end, Teardown::Reason::kDeadlock);
    nodes.Report(1, Detail::kPulse);
    EXPECT_FALSE(nodes.AsJudged().Find(2)->exit);
  }
}

TEST(Bulletins, DamagedBytesAreRefusedOrJudgedWithoutACrash) {
  ReportingNodes nodes(4);
  nodes.Train(30);
  const std::string whole = nodes.Write(1, Detail::kAll);
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string bytes = whole;
    bytes[random() % bytes.size()] ^= static_cast<char>(1 << random() % 8);
    nodes.others = {};
    try {
      nodes.others.Receive(bytes, 4, 2, 0);
    } catch (const MalformedBytes&) {
      ++refused;
    }
    EXPECT_EQ(nodes.AsJudged().size(), 4);
    Judge(nodes.AsJudged(), Scope::kPresent);
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace stepwatch
