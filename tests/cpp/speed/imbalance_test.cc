#include "speed/trials.h"

namespace stepwatch {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Imbalance, AHeavyStageBlamesNoRank) {
  for (int32_t heavy = 0; heavy < 4; ++heavy) {
    SCOPED_TRACE(heavy);
    const Finding finding = Trial{
        .ranks = 8, .body = [&](Script& script, bool faulty) {
          RunPipeline(script, 4, !faulty ? 11.5 : script.rank % 4 == heavy ? 16 : 10, 16);
        }}.Expect("imbalance/stage[]");
    EXPECT_THAT(finding.busiest, ElementsAre(heavy, heavy + 4));
  }
}

TEST(Imbalance, ASlowestRankThatChangesEveryStep) {
  for (const int32_t ranks : {2, 8, 64}) {
    SCOPED_TRACE(ranks);
    Trial{.ranks = ranks,
          .body =
              [&](Script& script, bool faulty) {
                script.Compute(50 * (faulty ? Jitter(script, 0.3) : std::exp(0.3 * 0.3 / 2)));
                script.Meet();
              }}
        .Expect("imbalance/batches[]");
  }
}

TEST(Imbalance, LatenessThatRotatesWithinAStepIsNotTakenForSlowTransfers) {
  Trial{.body = [](Script& script, bool faulty) {
    for (int layer = 0; layer < 8; ++layer) {
      script.Compute(!faulty ? 10 : layer % 4 == script.rank ? 19 : 7);
      script.Meet({.op = Op::kAllToAll}, 1);
    }
  }}.Expect("imbalance/batches[]");
}

TEST(Imbalance, CollectionsThatRotateAreCuredByCollectingTogether) {
  const Finding finding = Trial{
      .ranks = 8, .body = [](Script& script, bool faulty) {
        script.Compute(50 * Jitter(script));
        script.Collect(script.step % 16 == (faulty ? 2 * script.rank : 0) ? 40 : 0);
        script.Meet();
      }}.Expect("imbalance/gc[]");
  EXPECT_THAT(finding.advice, HasSubstr("--gc-every"));
}

TEST(Imbalance, OtherPausesThatRotate) {
  for (const int32_t ranks : {2, 8}) {
    Trial{.ranks = ranks,
          .body =
              [&](Script& script, bool faulty) {
                const bool pauses = faulty && script.step % (2 * ranks) == 2 * script.rank;
                script.Compute(50 * Jitter(script) + (pauses ? 40 : 0));
                script.Meet();
              }}
        .Expect("imbalance/pauses[]");
  }
}

TEST(Imbalance, WorkThatOneRankDoesNowAndThen) {
  for (const int period : {2, 3, 10}) {
    for (const int32_t ranks : {2, 8}) {
      const Finding finding = Trial{
          .ranks = ranks, .body = [&](Script& script, bool faulty) {
            script.Compute(50 * Jitter(script));
            if (faulty && script.rank == 0 && script.step % period == 0) script.InPhase("log", 90);
            script.Meet();
          }}.Expect("imbalance/occasional[]");
      EXPECT_THAT(finding.busiest, ElementsAre(0));
      EXPECT_THAT(finding.summary, HasSubstr("every " + std::to_string(period) + " steps"));
      EXPECT_THAT(finding.at, HasSubstr("\"log\""));
    }
  }
}

TEST(Imbalance, OccasionalWorkDoesNotHideAStraggler) {
  const Trial trial{.ranks = 2, .body = [](Script& script, bool) {
                      script.Compute((script.rank == 1 ? 54 : 50) * Jitter(script));
                      if (script.rank == 0 && script.step % 10 == 0) script.Compute(100);
                      script.Meet();
                    }};
  EXPECT_EQ(Gist(trial.Run(true).verdict), "straggler/compute[1]; imbalance/occasional[]");
}

TEST(Imbalance, OneLongPauseOrSavesOnOneRankAreNone) {
  const Trial trial{.body = [](Script& script, bool) {
    script.Compute(50 * Jitter(script) + (script.rank == 0 && script.step == 60 ? 30'000 : 0));
    if (script.rank == 1 && script.step % 10 == 5) script.Save(200);
    script.Meet();
  }};
  EXPECT_EQ(Gist(trial.Run(true).verdict), "");
}

void RunExperts(Script& script, double load, double pace) {
  script.Compute(20 * pace * Jitter(script));
  script.Meet({.op = Op::kAllToAll, .bytes = 1'000'000}, 1);
  script.Compute(30 * pace * load);
  script.Meet({.op = Op::kAllToAll, .bytes = std::llround(1e6 * load), .line = 11}, 1);
}

TEST(Imbalance, ABusyExpertIsNoStragglerAndASlowOneIs) {
  const Finding finding = Trial{.body = [](Script& script, bool faulty) {
                            RunExperts(script, !faulty ? 1 : script.rank == 2 ? 1.6 : 0.8, 1);
                          }}.Expect("imbalance/experts[]");
  EXPECT_THAT(finding.busiest, ElementsAre(2));
  Trial{.body = [](Script& script, bool faulty) {
    RunExperts(script, Jitter(script, 0.03, 1), faulty && script.rank == 2 ? 1.3 : 1);
  }}.Expect("straggler/compute[2]");
}

TEST(Imbalance, ThatBeginsInMidRunIsDatedAndIsNoSlowdownAsWell) {
  Trial{.ranks = 8,
        .onset = 100,
        .body =
            [](Script& script, bool faulty) {
              script.Compute(50 * Jitter(script) *
                             (!faulty                          ? 1
                              : script.step % 8 == script.rank ? 1.35
                                                               : 0.95));
              script.Meet();
            }}
      .Expect("imbalance/pauses[]");
}

TEST(Imbalance, AFewMoreTokensDoNotExcuseASlowMachine) {
  const Trial trial{.body = [](Script& script, bool) {
    const double load = Jitter(script, 0.1, 1) * (script.rank == 2 ? 1.2 : 1);
    script.Compute(42 * Jitter(script) * (script.rank == 2 ? 1.18 : 1));
    script.Meet({.op = Op::kAllToAll, .bytes = 1'000'000}, 1);
    script.Compute(8 * load);
    script.Meet({.op = Op::kAllToAll, .bytes = std::llround(1e6 * load), .line = 11}, 1);
  }};
  EXPECT_EQ(Gist(trial.Run(true).verdict), "straggler/compute[2]");
}

TEST(Imbalance, PausesOfOneNodeAreNotSaidToRotate) {
  const Finding finding = Trial{
      .ranks = 12, .ranks_a_host = 4, .body = [](Script& script, bool faulty) {
        script.Compute((faulty && script.rank / 4 == 1 && script.step % 4 == 0 ? 100 : 50) *
                       Jitter(script));
        script.Meet();
      }}.Expect("imbalance/occasional[]");
  EXPECT_THAT(finding.summary, HasSubstr("ranks 4-7 (n1)"));
}

TEST(Imbalance, ALoaderIsNotTakenOutTwiceInALongRun) {
  Trial{.steps = 400,
        .body =
            [](Script& script, bool faulty) {
              if (script.rank % 2 == 0) script.Load(faulty ? 40 : 0);
              RunPipeline(script, 2, 10);
            }}
      .Expect("slowdown/data[]");
}

}  // namespace
}  // namespace stepwatch
