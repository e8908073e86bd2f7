#include "analysis/numerics.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <random>

#include "simulated_job.h"

namespace stepwatch {
namespace {

using testing::HasSubstr;
using LossOf = std::function<double(int rank, int step)>;

void Give(SimulatedRank& rank, int64_t step, double value) {
  rank.Emit(Loss{step, value, rank.now_ns}.ToEvent(rank.now_ns));
}

void Step(SimulatedRank& rank, int64_t step, double value) {
  rank.now_ns += kStepNs;
  Give(rank, step, value);
  rank.Emit({.value = step, .kind = EventKind::kStepEnded});
}

void Train(SimulatedJob& job, int from, int to, const LossOf& loss_of) {
  for (int step = from; step < to; ++step) {
    int number = 0;
    for (SimulatedRank& rank : job) Step(rank, step, loss_of(number++, step));
  }
}

double Healthy(int rank, int step) { return 3 + 0.02 * std::sin(7.0 * step + rank); }
double Nan(int /*rank*/, int /*step*/) { return NAN; }

Verdict Live(SimulatedJob& job) { return {.findings = FindNumerics(job.Observe(), true)}; }
Verdict Whole(SimulatedJob& job) { return {.findings = FindNumerics(job.Observe(), false)}; }

TEST(NumericsTest, NamesTheRankThatWentFirstUnderOneIdLiveAndAfterwards) {
  SimulatedJob job(4);
  Train(job, 0, 10, Healthy);
  Train(job, 10, 11, [](int rank, int) { return rank == 2 ? NAN : 3; });
  const Verdict early = Live(job);
  ASSERT_EQ(Gist(early), "numerics/nan[2]");
  Train(job, 11, 30, Nan);
  const Verdict verdict = job.Judge();
  ASSERT_EQ(Gist(verdict), "numerics/nan[2]");
  const Finding& finding = verdict.findings[0];
  EXPECT_EQ(finding.id, early.findings[0].id);
  EXPECT_EQ(finding.step, 10);
  EXPECT_TRUE(finding.critical);
  EXPECT_EQ(finding.cost, 1);
}

TEST(NumericsTest, BlamesNobodyIfAllGoTogetherExceptInAJobOfOne) {
  for (const int size : {1, 3}) {
    SimulatedJob job(size);
    Train(job, 0, 5, Healthy);
    Train(job, 5, 7, [](int, int) { return -INFINITY; });
    EXPECT_EQ(Gist(Whole(job)), size == 1 ? "numerics/infinite[0]" : "numerics/infinite[]");
  }
}

TEST(NumericsTest, WaitsForPeersWhoseLossesAreLate) {
  for (const int steps_before : {0, 5}) {
    SimulatedJob job(2);
    Train(job, 0, steps_before, Healthy);
    Step(job[0], steps_before, 3);
    Step(job[0], steps_before + 1, NAN);
    EXPECT_EQ(Gist(Live(job)), "");
    Step(job[1], steps_before, NAN);
    EXPECT_EQ(Gist(Live(job)), "numerics/nan[1]");
  }
}

TEST(NumericsTest, APeerThatNeverGivesThatLossLeavesOnlyASuspect) {
  SimulatedJob job(2);
  Train(job, 0, 5, Healthy);
  Step(job[0], 5, NAN);
  job.Pass(11 * kSecond);
  const Verdict verdict = Live(job);
  ASSERT_EQ(Gist(verdict), "numerics/nan[]");
  EXPECT_EQ(verdict.findings[0].suspects, Ranks{0});
}

TEST(NumericsTest, AFiniteMicroBatchNeitherClearsAStepNorVouchesForIt) {
  SimulatedJob job(2);
  Train(job, 0, 5, Healthy);
  Give(job[0], 5, NAN);
  Step(job[0], 5, 3);
  Give(job[1], 5, 3);
  EXPECT_EQ(Gist(Live(job)), "");
  Step(job[1], 5, NAN);
  for (SimulatedRank& rank : job) {
    Give(rank, 6, 3);
    Step(rank, 6, NAN);
  }
  EXPECT_EQ(Gist(Live(job)), "numerics/nan[]");
  EXPECT_EQ(Gist(Whole(job)), "numerics/nan[]");
}

TEST(NumericsTest, ALossThatComesBackIsAWarningAndNotOngoing) {
  SimulatedJob job(2);
  Train(job, 0, 20, [](int rank, int step) { return rank == 1 && step == 7 ? INFINITY : 3; });
  EXPECT_EQ(Gist(Live(job)), "");
  const Verdict verdict = Whole(job);
  ASSERT_EQ(Gist(verdict), "numerics/infinite[1]");
  EXPECT_FALSE(verdict.findings[0].critical);
  EXPECT_FALSE(verdict.findings[0].cost);
  EXPECT_THAT(verdict.findings[0].summary, HasSubstr("finite again at step 8"));
}

TEST(NumericsTest, ManyPassingNansStayBoundedAndDoNotHideALastingOne) {
  SimulatedJob job(2);
  Train(job, 0, 2000, [](int rank, int step) { return step % 20 == 3 + rank ? NAN : 3; });
  Train(job, 2000, 2001, [](int rank, int) { return rank == 1 ? NAN : 3; });
  Train(job, 2001, 2005, Nan);
  EXPECT_LE(job[0].Observe().losses.not_finite.size(), 12);
  EXPECT_EQ(Gist(Live(job)), "numerics/nan[1]");
  const Verdict verdict = Whole(job);
  ASSERT_EQ(verdict.findings.size(), 6);
  EXPECT_EQ(verdict.findings[0].step, 2000);
  EXPECT_EQ(verdict.findings[1].step, 3);
}

TEST(NumericsTest, TheSameStepAfterARollbackIsAnotherFinding) {
  SimulatedJob job(2);
  for (const int from : {0, 5}) {
    Train(job, from, 10, Healthy);
    Train(job, 10, 12, Nan);
  }
  const Verdict verdict = Whole(job);
  ASSERT_EQ(Gist(verdict), "numerics/nan[]; numerics/nan[]");
  EXPECT_NE(verdict.findings[0].id, verdict.findings[1].id);
  EXPECT_FALSE(verdict.findings[1].critical);
}

TEST(NumericsTest, ASaveThatTheHostBeganBeforeTheNanArrivedStillCameAfterIt) {
  SimulatedJob job(1);
  SimulatedRank& rank = job[0];
  Train(job, 0, 5, Healthy);
  const int64_t given_ns = std::exchange(rank.now_ns, rank.now_ns + kSecond);
  rank.Emit(Loss{5, NAN, given_ns}.ToEvent(rank.now_ns));
  rank.Add(Checkpoints{.committed = Commit{4, "a", given_ns - kMillisecond}});
  EXPECT_THAT(Whole(job).findings.at(0).advice, HasSubstr("step 4, which is from before"));
  rank.Add(Checkpoints{.committed = Commit{5, "b", given_ns + kMillisecond}});
  EXPECT_THAT(Whole(job).findings.at(0).advice, HasSubstr("of step 5, came after"));
}

TEST(NumericsTest, AHugeDoubleIsNotInfinite) {
  SimulatedJob job(1);
  Train(job, 0, 50, [](int, int step) { return step % 2 == 0 ? 1e300 : -1e300; });
  EXPECT_EQ(Gist(Whole(job)), "");
}

TEST(NumericsTest, ASpikeOfAllRanksIsOngoingUntilTheLossCalmsDown) {
  for (const auto& [height, steps] : {std::pair(9.0, 1), std::pair(3.6, 4)}) {
    SimulatedJob job(4);
    Train(job, 0, 100, Healthy);
    Train(job, 100, 100 + steps, [height](int, int) { return height; });
    Train(job, 100 + steps, 106, Healthy);
    const Verdict live = Live(job);
    ASSERT_EQ(Gist(live), "numerics/spike[]");
    Train(job, 106, 300, Healthy);
    EXPECT_EQ(Gist(Live(job)), "");
    const Verdict verdict = Whole(job);
    ASSERT_EQ(Gist(verdict), "numerics/spike[]");
    EXPECT_EQ(verdict.findings[0].id, live.findings[0].id);
    EXPECT_EQ(verdict.findings[0].step, 100);
    EXPECT_FALSE(verdict.findings[0].critical);
  }
}

TEST(NumericsTest, OneRankAloneMustSpikeFarHigher) {
  for (const double height : {9, 40}) {
    SimulatedJob job(4);
    Train(job, 0, 120, [&](int rank, int step) {
      return rank == 3 && step == 100 ? height : Healthy(rank, step);
    });
    EXPECT_EQ(Gist(Whole(job)), height == 9 ? "" : "numerics/spike[3]");
  }
}

// A rank's loss in a step, from its own noise and a slow wander of deviation 1 that all share.
struct Curve {
  const char* name;
  double (*loss)(std::mt19937_64& random, double step, double wander);
};

double Normal(std::mt19937_64& random) { return std::normal_distribution()(random); }
bool Chance(std::mt19937_64& random, double p) { return std::bernoulli_distribution(p)(random); }
double Language(double step) { return 2 + 9 / std::pow(1 + step / 10, 0.5); }

const Curve kHealthyCurves[] = {
    {"falling", [](auto& r, double s, double) { return Language(s) * (1 + 0.02 * Normal(r)); }},
    {"heavy tails",
     [](auto& r, double s, double) {
       return Language(s) * (1 + 0.02 * std::student_t_distribution(4.0)(r));
     }},
    {"small batches",
     [](auto& r, double s, double) { return Language(s) * std::exp(0.5 * Normal(r)); }},
    {"one sample a batch", [](auto& r, double, double) { return std::pow(Normal(r), 2); }},
    {"near zero, with hard samples",
     [](auto& r, double s, double) {
       return (2 * std::exp(-s / 30) + 1e-4) * std::exp(Normal(r)) + 3 * Chance(r, 0.003);
     }},
    {"mostly zero", [](auto& r, double, double) { return 1.0 * Chance(r, 0.003); }},
    {"through zero",
     [](auto& r, double s, double) { return 4 * std::exp(-s / 300) - 2 + 0.1 * Normal(r); }},
    {"negative", [](auto& r, double s, double) { return -50 - s / 20 + Normal(r); }},
    {"around zero", [](auto& r, double, double w) { return 0.01 * (w + Normal(r)); }},
    {"wandering", [](auto& r, double, double w) { return 1 + 0.05 * w + 0.02 * Normal(r); }},
    {"rising", [](auto& r, double s, double) { return 1 + s / 500 + 0.01 * Normal(r); }},
};

// Without a Digester for each event, which would take most of the time.
std::vector<Finding> Simulate(const Curve& curve, int ranks, int steps, uint64_t seed,
                              const LossOf& factor) {
  std::mt19937_64 random(seed);
  std::vector<Digest> digests(ranks);
  double wander = Normal(random);
  for (int step = 0; step < steps; ++step) {
    wander = 0.95 * wander + 0.31 * Normal(random);
    for (int rank = 0; rank < ranks; ++rank) {
      const Loss loss{step, curve.loss(random, step, wander) * factor(rank, step)};
      ObserveLoss(digests[rank].losses, loss.ToEvent(0));
    }
  }
  Job job;
  for (Digest& digest : digests) {
    digest.identity.rank = job.size();
    job.by_rank.push_back(&digest);
  }
  return FindNumerics(job, false);
}

TEST(NumericsTest, HealthyLossesRaiseNothing) {
  for (const Curve& curve : kHealthyCurves) {
    for (const auto& [ranks, runs] : {std::pair(1, 100), std::pair(2, 25), std::pair(64, 2)}) {
      for (int seed = 0; seed < runs; ++seed) {
        for (const Finding& finding :
             Simulate(curve, ranks, 1000, seed, [](int, int) { return 1; })) {
          ADD_FAILURE() << curve.name << ", " << ranks << " ranks, seed " << seed << ", step "
                        << *finding.step << ": " << finding.summary;
        }
      }
    }
  }
}

TEST(NumericsTest, ASpikeOfAHalfIsFoundInAFallingNoisyLoss) {
  const auto spike = [](int, int step) {
    return step < 600 ? 1 : 1 + 0.5 * std::exp((600 - step) / 20.0);
  };
  for (const int ranks : {1, 8}) {
    for (int seed = 0; seed < 50; ++seed) {
      const std::vector<Finding> findings = Simulate(kHealthyCurves[0], ranks, 800, seed, spike);
      ASSERT_EQ(findings.size(), 1) << ranks << " ranks, seed " << seed;
      EXPECT_EQ(findings[0].step, 600);
    }
  }
}

}  // namespace
}  // namespace stepwatch
