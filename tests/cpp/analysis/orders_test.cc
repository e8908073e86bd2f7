#include "analysis/orders.h"

#include <gmock/gmock.h>

#include <functional>
#include <random>

#include "simulated_job.h"

namespace stepwatch {
namespace {

using testing::Contains;
using testing::HasSubstr;

// A script gives each rank's step as text. A letter is an all_reduce from a line of its own, a
// digit is a broadcast with that root, '|' ends a step and '?' loses an all_reduce's events.
using CallsOfStep = std::function<std::string(int32_t rank, int step)>;

void Play(SimulatedRank& rank, const std::string& text, uint32_t group = kWorld) {
  for (const char call : text) {
    if (call == '|') {
      rank.EndStep();
    } else if (call == '?') {
      rank.Run({.group = group, .flags = kBackground});
      rank.Lose(2);
    } else if (call <= '9') {
      rank.Run({.op = Op::kBroadcast, .group = group, .peer = call - '0'});
    } else {
      rank.Run({.group = group, .line = call});
    }
  }
}

void Play(SimulatedJob& job, int first_step, int end_step, const CallsOfStep& script) {
  int32_t number = 0;
  for (SimulatedRank& rank : job) {
    for (int step = first_step; step < end_step; ++step) Play(rank, script(number, step));
    ++number;
  }
}

// "rank 1 in step 30 at b", or nothing.
std::string Blame(SimulatedJob& job) {
  const std::optional<Finding> finding = FindSilentReordering(job.Observe());
  if (!finding) return "";
  return "rank " + std::to_string(finding->ranks.at(0)) + " in step " +
         std::to_string(finding->step.value()) + " at " +
         static_cast<char>(finding->location.value().line);
}

std::string Blame(int32_t size, const CallsOfStep& script, int steps = 60) {
  SimulatedJob job(size);
  Play(job, 0, steps, script);
  return Blame(job);
}

// Rank 1 runs `odd` in step 30, and everything else is `usual`.
CallsOfStep Once(const std::string& usual, const std::string& odd) {
  return [=](int32_t rank, int step) { return rank == 1 && step == 30 ? odd : usual; };
}

TEST(Order, ASwapIsAWarningThatNamesTheRankStepAndLineAndKeepsItsId) {
  const CallsOfStep script = [](int32_t rank, int step) {
    return rank == 1 && step >= 30 ? "ba|" : "ab|";
  };
  for (const int32_t size : {2, 3, 64}) {
    SimulatedJob job(size);
    Play(job, 0, 31, script);
    const Verdict early = job.Judge();
    ASSERT_EQ(Gist(early), "collective_mismatch/order[1]");
    EXPECT_FALSE(early.findings[0].critical);
    EXPECT_FALSE(early.end);
    EXPECT_THAT(early.findings[0].evidence,
                Contains(HasSubstr("ran all_reduce (train.py:98) where its earlier steps came to "
                                   "all_reduce (train.py:97)")));
    Play(job, 31, 200, script);
    EXPECT_EQ(Blame(job), "rank 1 in step 30 at b");
    EXPECT_EQ(job.Judge().findings.at(0).id, early.findings[0].id);
  }
}

TEST(Order, OneOddStepIsEnough) {
  EXPECT_EQ(Blame(3, Once("abc|", "acb|")), "rank 1 in step 30 at c");
  EXPECT_EQ(Blame(3, Once("abc|", "bcx|")), "rank 1 in step 30 at a");
  EXPECT_EQ(Blame(3, Once("abc|", "xab|")), "rank 1 in step 30 at x");
  EXPECT_EQ(Blame(2, Once("abbbb|", "bbbbx|")), "rank 1 in step 30 at a");
  EXPECT_EQ(Blame(3, Once("abcd|", "xbdc|")), "rank 1 in step 30 at d");
}

TEST(Order, ASkippedCallThatALaterStepMakesUpForIsFound) {
  for (const int later : {31, 40}) {
    EXPECT_EQ(Blame(3,
                    [&](int32_t rank, int step) {
                      if (rank == 1 && step == 30) return "ac|";
                      return rank == 1 && step == later ? "xabc|" : "abc|";
                    }),
              "rank 1 in step 30 at b");
  }
}

TEST(Order, ItIsFoundAmongRanksWithOtherLinesAndOtherMarks) {
  EXPECT_EQ(Blame(3,
                  [](int32_t rank, int step) {
                    if (rank == 1) return step == 30 ? "bac|" : "abc|";
                    return rank == 0 ? "pqr|" : "a|bc";
                  }),
            "rank 1 in step 30 at b");
}

TEST(Order, ALongRunStaysBoundedAndKeepsTheFinding) {
  SimulatedJob job(2);
  Play(job, 0, 100'000, [](int32_t rank, int step) {
    if (rank == 1 && step == 5015) return "bac|";
    if (step % 500 == 0) return "acb|";
    if (step % 20 == 0) return rank == 0 ? "abxeee|" : "abceee|";
    return "abc|";
  });
  EXPECT_EQ(Blame(job), "rank 1 in step 5015 at b");
  std::string bytes;
  Encoder(bytes).Put(job[1].Observe().orders);
  EXPECT_LT(bytes.size(), 40'000);
  EXPECT_EQ(Decoder(bytes).Read<Orders>().reorderings.size(),
            job[1].Observe().orders.reorderings.size());
}

TEST(Order, CallsFromOtherLinesAreLegal) {
  EXPECT_EQ(Blame(3, [](int32_t rank, int) { return rank == 0 ? "ba|" : "ab|"; }), "");
  EXPECT_EQ(Blame(3, Once("abc|", "axc|")), "");
  EXPECT_EQ(Blame(3, Once("abc|", "xyz|")), "");
  EXPECT_EQ(Blame(3, Once("aaab|", "aabb|")), "");  // it ran out of data one call sooner
}

TEST(Order, ARotatingRootOrOwnerIsLegal) {
  EXPECT_EQ(Blame(3, [](int32_t, int step) { return step / 20 % 2 == 0 ? "a01|" : "a10|"; }), "");
  const CallsOfStep hand_over = [](int32_t rank, int step) {
    std::string text = "bbc|";
    const int owned = (rank + step / 20) % 4;
    if (owned < 2) text[owned] = 'a';
    return text;
  };
  EXPECT_EQ(Blame(4, hand_over, 100), "");
}

TEST(Order, APeerThatCallsFromOneLineCannotTell) {
  EXPECT_EQ(Blame(2,
                  [](int32_t rank, int step) {
                    if (rank == 0) return "xx|";
                    return step < 30 ? "ab|" : "ba|";
                  }),
            "");
}

TEST(Order, AJoinedRankThatShadowsTheOthersIsLegal) {
  EXPECT_EQ(Blame(2,
                  [](int32_t rank, int step) {
                    if (rank == 0 && step >= 25 && step < 35) return step == 30 ? "jj" : "jjj";
                    return step == 30 ? "ac|" : "abc|";
                  }),
            "");
}

TEST(Order, AMarkThatMovesIsLegal) {
  for (const std::string later : {"ab|c", "a|bc", "abc", "a|b|c|"}) {
    const CallsOfStep script = [&](int32_t rank, int step) {
      return rank == 1 && step >= 30 ? later : "abc|";
    };
    EXPECT_EQ(Blame(2, script), "") << later;
    EXPECT_EQ(Blame(2, Once("abc|", later)), "") << later;
  }
}

TEST(Order, MessagesAndTheOrderBetweenGroupsDoNotCount) {
  SimulatedJob job(4);
  for (int32_t number = 0; number < 4; ++number) {
    SimulatedRank& rank = job[number];
    const uint32_t pair = rank.AddGroup("pair", {number & 2, number | 1});
    for (int step = 0; step < 60; ++step) {
      const bool is_odd = number == 1 && step >= 30;
      if (is_odd) Play(rank, "pq", pair);
      for (const bool sends : {is_odd, !is_odd}) {
        rank.Run({.op = sends ? Op::kSend : Op::kRecv, .line = 20 + sends, .peer = number ^ 1});
      }
      Play(rank, "ab");
      if (!is_odd) Play(rank, number >= 2 && step >= 20 ? "qp" : "pq", pair);
      rank.EndStep();
    }
  }
  EXPECT_EQ(Blame(job), "");
  for (const int32_t number : {0, 1}) Play(job[number], number == 0 ? "qp|" : "pq|", kWorld + 1);
  EXPECT_EQ(Blame(job), "rank 0 in step 60 at q");
}

TEST(Order, NothingIsSaidUntilEveryMemberIsSeenToHaveGotThere) {
  SimulatedJob job(3);
  Play(job, 0, 30, [](int32_t, int) { return "ab|"; });
  Play(job[1], "ba|ba|");
  Play(job[0], "ab|");
  EXPECT_EQ(Blame(job), "");
  Play(job[2], "ab|");
  EXPECT_EQ(Blame(job), "rank 1 in step 30 at b");
  Job one_node = job.Observe();
  one_node.by_rank[2] = nullptr;
  EXPECT_FALSE(FindSilentReordering(one_node));
}

// All ranks run one stream of calls, which keeps changing. They differ in where they mark their
// steps, in stand-ins, in lost events and in how far they have got.
TEST(Order, RanksThatChangeTogetherAreNeverBlamed) {
  std::mt19937 random(8);
  for (int trial = 0; trial < 1500; ++trial) {
    const auto size = static_cast<int32_t>(2 + random() % 2);
    std::string habit = std::string("abcab").substr(0, 2 + random() % 4);
    std::vector<std::string> steps;
    while (steps.size() < 120) {
      std::string step = habit;
      const auto change = random() % 100;
      if (change < 4) std::ranges::shuffle(step, random);
      if (change == 4 && step.size() > 2) step.erase(random() % step.size(), 1);
      if (change == 5 || change == 6) step.insert(random() % step.size(), 1 + random() % 3, 'e');
      if (change == 7) step += habit;
      if (random() % 2 == 0) habit = step;
      steps.push_back(step);
    }
    SimulatedJob job(size);
    for (SimulatedRank& rank : job) {
      const char marked_before = "|abc"[random() % 4];
      const size_t lost_from = random() % 400;
      const size_t lost_to = lost_from + random() % 30;
      for (size_t number = 0, end = steps.size() - random() % 20; number < end; ++number) {
        std::string text = steps[number];
        const size_t mark = std::min(text.find(marked_before), text.size());
        if (random() % 50 == 0) text[random() % text.size()] = 'x';
        const bool is_lost = number >= lost_from && number < lost_to;
        Play(rank, is_lost ? std::string(text.size(), '?') : text.insert(mark, "|"));
      }
    }
    ASSERT_EQ(Blame(job), "") << "trial " << trial;
  }
}

}  // namespace
}  // namespace stepwatch
