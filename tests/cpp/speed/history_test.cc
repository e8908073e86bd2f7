#include "analysis/speed/baseline.h"
#include "speed/trials.h"

namespace stepwatch {
namespace {

using testing::Contains;
using testing::HasSubstr;

Trial AllAt(int steps, const std::function<double(int step)>& ms) {
  return {.steps = steps, .body = [=](Script& script, bool) {
            script.Compute(ms(script.step) * Jitter(script, 0.02));
            script.Meet();
          }};
}

TEST(Slowdowns, OfAllRanksAreDated) {
  for (const int onset : {30, 200, 5000}) {
    SCOPED_TRACE(onset);
    Trial{.steps = 60,
          .onset = onset,
          .body =
              [](Script& script, bool faulty) {
                script.Compute((faulty ? 55 : 50) * Jitter(script, 0.02));
                script.Meet();
              }}
        .Expect("slowdown/compute[]");
  }
}

TEST(Slowdowns, AreFoundInAPipelineAndPastPeriodicEvaluation) {
  Trial{.onset = 100,
        .body = [](Script& script, bool faulty) { RunPipeline(script, 4, faulty ? 12 : 10, 4); }}
      .Expect("slowdown/compute[]");
  const Verdict verdict =
      AllAt(200, [](int step) { return step % 10 == 0 ? 300
                                       : step > 100   ? 55
                                                      : 50; })
          .Run(true)
          .verdict;
  ASSERT_EQ(Gist(verdict), "slowdown/compute[]");
  EXPECT_NEAR(*verdict.findings[0].step, 100, 3);
}

TEST(Slowdowns, ADriftIsDatedFromItsStart) {
  const Verdict verdict =
      AllAt(1000, [](int step) { return 50 + std::max(step - 400, 0) / 100.0; }).Run(true).verdict;
  ASSERT_EQ(Gist(verdict), "slowdown/compute[]");
  EXPECT_NEAR(*verdict.findings[0].step, 400, 50);
  EXPECT_NEAR(*verdict.findings[0].cost, 1 - 50 / 56.0, 0.02);
  EXPECT_THAT(verdict.findings[0].summary, HasSubstr("gradually"));
}

TEST(Slowdowns, OneThatHasPassedIsReportedOnlyAfterwards) {
  const Trial::Outcome outcome =
      AllAt(900, [](int step) { return step >= 300 && step < 500 ? 70 : 50; }).Run(true);
  EXPECT_EQ(Gist(outcome.live), "");
  ASSERT_EQ(Gist(outcome.verdict), "slowdown/compute[]");
  EXPECT_NEAR(outcome.verdict.findings[0].figures.at("until_step"), 500, 3);
}

TEST(Slowdowns, WarmingUpALuckyStretchAndSmallChangesAreNone) {
  for (const auto& ms : std::vector<std::function<double(int)>>{
           [](int step) { return 50 + 500.0 / (1 + step); },
           [](int step) { return step >= 300 && step < 340 ? 40 : 50; },
           [](int step) { return step >= 300 ? 51.5 : 50; }}) {
    EXPECT_EQ(Gist(AllAt(600, ms).Run(true).verdict), "");
  }
}

TEST(Slowdowns, AStragglerDoesNotHideOne) {
  const Trial trial{.steps = 300, .body = [](Script& script, bool) {
                      script.Compute((script.step >= 200 ? 60 : 50) *
                                     (script.rank == 1 && script.step >= 100 ? 1.3 : 1) *
                                     Jitter(script));
                      script.Meet();
                    }};
  const Verdict verdict = trial.Run(true).verdict;
  ASSERT_EQ(Gist(verdict), "straggler/compute[1]; slowdown/compute[]");
  EXPECT_NEAR(*verdict.findings[1].step, 200, 3);
}

TEST(Slowdowns, MoreMicroBatchesAreCalledMoreWork) {
  Trial{.onset = 60,
        .body =
            [](Script& script, bool more) {
              for (int batch = 0; batch < (more ? 3 : 2); ++batch) {
                script.Compute(30 * Jitter(script));
                script.Meet();
              }
            }}
      .Expect("slowdown/work[]");
}

TEST(Slowdowns, ALoaderThatStarvesEveryRank) {
  for (const int onset : {0, 80}) {
    const Finding finding = Trial{
        .onset = onset, .body = [](Script& script, bool faulty) {
          script.Load(faulty ? 20 : 0.1);
          script.Compute(50 * Jitter(script));
          script.Meet();
        }}.Expect("slowdown/data[]");
    EXPECT_EQ(finding.location->line, 5);
  }
  // Workers deliver in bursts, and out of phase between ranks.
  Trial{.body = [](Script& script, bool faulty) {
    script.Load(faulty && script.step % 4 == script.rank / 2 ? 60 : 0.1);
    script.Compute(50 * Jitter(script));
    script.Meet();
  }}.Expect("slowdown/data[]");
}

TEST(Slowdowns, IrregularSpikesOfAllRanks) {
  const auto with = [](const std::function<void(Script&)>& pause) {
    return Trial{.steps = 200, .body = [=](Script& script, bool faulty) {
                   script.Compute(50 * Jitter(script));
                   if (faulty && Mix(script.step) % 12 == 0) pause(script);
                   script.Meet();
                 }};
  };
  with([](Script& script) { script.Compute(200); }).Expect("slowdown/spikes[]");
  const Verdict planned =
      with([](Script& script) { script.InPhase("eval", 200); }).Run(true).verdict;
  EXPECT_EQ(Gist(planned), "");
  EXPECT_NEAR(planned.profile->spikes.at(0).seconds, 0.25, 0.01);
}

Trial Transferring(double healthy_ms, double faulty_ms, int onset) {
  return {.onset = onset, .body = [=](Script& script, bool faulty) {
            script.Compute(50 * Jitter(script));
            script.Meet({.group = kPair}, 0.1);
            script.Meet({.bytes = 100'000'000}, faulty ? faulty_ms : healthy_ms);
          }};
}

TEST(Communication, ThatIsExposedOrHasSlowed) {
  Transferring(0.1, 40, 0).Expect("comm_bound/exposed[]");
  for (const double ms : {15, 60}) {
    EXPECT_THAT(Transferring(5, ms, 300).Expect("comm_bound/fall[]").evidence,
                Contains(HasSubstr("all_reduce of 100 MB in group default")));
  }
}

TEST(Communication, BandwidthLeavesOutTheWaitForLateRanks) {
  const Trial trial{.steps = 3000, .body = [](Script& script, bool) {
                      script.Compute(script.rank == script.step % 4 ? 90 : 50);
                      script.Meet({.bytes = 100'000'000}, script.step % 5 == 0 ? 20 : 10);
                      script.Meet({.op = Op::kAllGather, .group = kPair, .bytes = 8'000'000}, 2);
                    }};
  const std::vector<Transfer> transfers = trial.Run(true).verdict.transfers;
  ASSERT_EQ(transfers.size(), 3);
  const Transfer::Durations& reduce = *transfers[0].durations;
  EXPECT_EQ(transfers[0].count, 2999);
  EXPECT_NEAR(reduce.p50, 0.010, 1e-5);
  EXPECT_NEAR(reduce.p99, 0.020, 1e-5);
  EXPECT_NEAR(reduce.late, 0.030, 1e-4);
  EXPECT_NEAR(*reduce.algorithm_bandwidth, 10e9, 1e7);
  EXPECT_NEAR(*reduce.bus_bandwidth, 15e9, 1e7);
  EXPECT_NEAR(*transfers[1].durations->bus_bandwidth, 2e9, 1e7);
}

TEST(Communication, IsNotBlamedWhileTheLateRankMayBeOnAnotherNode) {
  SimulatedTraining training(4);
  training.Run(100, [](Script& script) {
    script.Compute(script.rank == 3 ? 100 : 50);
    script.Meet();
  });
  Job job = training.job.Observe();
  job.by_rank[3] = nullptr;
  EXPECT_EQ(Gist(Judge(job, Scope::kPresent)), "");
}

Verdict Against(const Trial& trial, bool faulty) {
  SimulatedJob job(trial.ranks);
  Verdict verdict = trial.Run(faulty).verdict;
  CompareWithBaseline(job.Observe(), trial.Run(false).verdict, trial.ranks, verdict);
  return verdict;
}

TEST(Baseline, SaysWhatChanged) {
  const Trial trial{.body = [](Script& script, bool faulty) {
    script.Compute(50 * Jitter(script));
    script.InPhase("loss", faulty ? 15 : 5);
    script.Meet();
  }};
  EXPECT_EQ(Gist(Against(trial, false)), "");
  const Verdict verdict = Against(trial, true);
  ASSERT_EQ(Gist(verdict), "slowdown/compute[]");
  EXPECT_NEAR(*verdict.findings[0].cost, 10 / 65.5, 0.01);
  EXPECT_THAT(verdict.findings[0].at, HasSubstr("\"loss\""));
  EXPECT_THAT(verdict.changes, Contains(testing::Field(&Change::what, HasSubstr("\"loss\""))));
  EXPECT_EQ(Gist(Against(Transferring(5, 60, 0), true)), "comm_bound/fall[]");
}

TEST(Baseline, AddsNothingThatAStragglerExplains) {
  const Trial trial{.body = [](Script& script, bool faulty) {
    script.Compute((faulty && script.rank == 1 ? 70 : 50) * Jitter(script));
    script.Meet();
  }};
  EXPECT_EQ(Gist(Against(trial, true)), "straggler/compute[1]");
}

TEST(Baseline, APassingStragglerDoesNotHideARegression) {
  const Trial trial{.steps = 1000, .body = [](Script& script, bool faulty) {
                      const bool drags = faulty && script.rank == 1 && script.step / 50 == 5;
                      script.Compute((faulty ? 260 : 200) * (drags ? 1.5 : 1) * Jitter(script));
                      script.Meet();
                    }};
  EXPECT_EQ(Gist(Against(trial, true)), "straggler/compute[1]; slowdown/compute[]");
}

TEST(Communication, ASlowLinkInOneGroupIsNamedAndIsNoImbalance) {
  for (const int onset : {0, 100}) {
    const Finding finding = Trial{
        .ranks = 8, .onset = onset, .body = [](Script& script, bool faulty) {
          for (int layer = 0; layer < 4; ++layer) {
            script.Compute(50 * Jitter(script));
            script.Meet({.group = kPair, .bytes = 1 << 20},
                        faulty && script.rank / 2 == 2 ? 20 : 5);
          }
          script.Meet({.group = kEveryOther});
        }}.Expect("comm_bound/link[]");
    EXPECT_THAT(finding.suspects, testing::ElementsAre(4, 5));
  }
}

TEST(Slowdowns, SeveralSchedulesTogetherAreNoSpikes) {
  const Trial trial = AllAt(1000, [](int step) {
    return step % 50 == 0 || step % 78 == 0 || step % 391 == 0 ? 500 : 50;
  });
  EXPECT_EQ(Gist(trial.Run(true).verdict), "");
}

}  // namespace
}  // namespace stepwatch
