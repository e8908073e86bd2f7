#include "speed/trials.h"

namespace stepwatch {
namespace {

using testing::HasSubstr;

double Pace(const Script& script, bool is_slow, double slowdown = 0.3) {
  return Jitter(script) * (is_slow ? 1 + slowdown : 1);
}

TEST(Stragglers, TheRootIsBlamedAndNotItsTensorParallelPartner) {
  const Finding finding = Trial{
      .ranks = 8, .onset = 50, .body = [](Script& script, bool faulty) {
        for (int layer = 0; layer < 10; ++layer) {
          script.Compute(8 * Pace(script, faulty && script.rank == 5));
          script.Meet({.group = kPair, .line = 10 + layer}, 1);
        }
        script.Meet({.group = kEveryOther}, 5);
      }}.Expect("straggler/compute[5]");
  EXPECT_THAT(finding.summary, HasSubstr("without that the job would run 2"));
  EXPECT_THAT(finding.evidence, testing::Contains(HasSubstr("no one phase or call")));
}

TEST(Stragglers, AreFoundInAnyStageOfAPipeline) {
  for (const int32_t stages : {2, 4}) {
    for (int32_t culprit = 0; culprit < stages; ++culprit) {
      SCOPED_TRACE(testing::Message() << stages << " stages");
      Trial{.ranks = 2 * stages,
            .body =
                [&](Script& script, bool faulty) {
                  RunPipeline(script, stages, faulty && script.rank == culprit ? 14 : 10);
                }}
          .Expect("straggler/compute[" + std::to_string(culprit) + "]");
    }
  }
}

TEST(Stragglers, AStageWithNoPeerIsHeldAgainstItsOwnPast) {
  const Finding finding = Trial{
      .onset = 60, .body = [](Script& script, bool faulty) {
        RunPipeline(script, 4, faulty && script.rank == 2 ? 13 : 10);
      }}.Expect("straggler/compute[2]");
  EXPECT_THAT(finding.summary, HasSubstr("slower than it had been"));
}

TEST(Stragglers, AStageIsNotSlowBecauseAnotherHasBecomeFaster) {
  const Trial trial{.ranks = 2, .onset = 60, .body = [](Script& script, bool later) {
                      RunPipeline(script, 2, !later && script.rank == 0 ? 12 : 10);
                    }};
  EXPECT_THAT(Gist(trial.Run(true).verdict), testing::Not(HasSubstr("straggler")));
}

TEST(Stragglers, TheUserCanOverrideRoles) {
  SimulatedTraining training(4);
  for (SimulatedRank& rank : training.job) rank.Add(Role{"same"});
  training.Run(60, [](Script& script) { RunPipeline(script, 4, script.rank == 1 ? 15 : 10); });
  EXPECT_EQ(Gist(training.job.Judge()), "straggler/compute[1]");
}

TEST(Stragglers, ASlowNodeIsOneFinding) {
  for (const int32_t ranks : {8, 32}) {
    const Finding finding = Trial{
        .ranks = ranks, .ranks_a_host = 4, .body = [](Script& script, bool faulty) {
          script.Compute(
              50 * Pace(script, faulty && script.rank / 4 == 1, 0.15 + 0.01 * (script.rank % 4)));
          script.Meet();
        }}.Expect("straggler/compute[4,5,6,7]");
    EXPECT_THAT(finding.summary, HasSubstr("node n1"));
  }
}

TEST(Stragglers, HealthyNeighboursAreNotDrawnIn) {
  const Trial trial{.ranks = 12, .ranks_a_host = 4, .body = [](Script& script, bool) {
                      script.Compute(50 * Pace(script, script.rank == 4 || script.rank == 5,
                                               script.rank == 4 ? 0.3 : 0.2));
                      script.Meet();
                    }};
  const Verdict verdict = trial.Run(true).verdict;
  ASSERT_EQ(Gist(verdict), "straggler/compute[4]; straggler/compute[5]");
  EXPECT_NEAR(*verdict.findings[1].cost, 0.2 / 1.3, 0.02);  // as if it were the only one
}

TEST(Stragglers, TheCauseAndThePlaceAreNamed) {
  const auto with = [](const std::function<void(Script&, double)>& extra) {
    return Trial{.body = [=](Script& script, bool faulty) {
      extra(script, faulty && script.rank == 1 ? 15 : 1);
      script.Compute(30 * Jitter(script));
      script.Meet({.line = 20});
      script.Compute(20);
      script.Meet({.line = 30});
    }};
  };
  EXPECT_EQ(with(&Script::Load).Expect("straggler/data[1]").location->line, 5);
  EXPECT_EQ(with(&Script::Collect).Expect("straggler/gc[1]").at, "");
  EXPECT_THAT(with([](Script& script, double ms) { script.InPhase("augment", ms); })
                  .Expect("straggler/compute[1]")
                  .at,
              HasSubstr("phase \"augment\", from train.py:6"));
  EXPECT_EQ(with(&Script::Compute).Expect("straggler/compute[1]").location->line, 20);
}

TEST(Stragglers, CpuContentionAndThrottlingAreToldApart) {
  for (int64_t CpuDelays::* delay : {&CpuDelays::queued_ns, &CpuDelays::throttled_ns}) {
    SimulatedTraining training(3);
    CpuDelays delays;
    for (int round = 0; round < 10; ++round) {
      training.Run(8, [](Script& script) {
        script.Compute(script.rank == 2 ? 70 : 50);
        script.Meet();
      });
      delays.*delay += 8 * (20 * kMillisecond);
      for (const int32_t rank : {0, 1, 2}) training.job[rank].Add(rank == 2 ? delays : CpuDelays{});
    }
    const Verdict verdict = training.job.Judge();
    ASSERT_EQ(Gist(verdict), "straggler/cpu[2]");
    EXPECT_THAT(verdict.findings[0].summary,
                HasSubstr(delay == &CpuDelays::queued_ns ? "core" : "quota"));
  }
}

TEST(Stragglers, OneThatHasRecoveredIsReportedOnlyAfterwards) {
  const Trial trial{.steps = 400, .body = [](Script& script, bool) {
                      script.Compute(100 * Pace(script, script.rank == 3 && script.step >= 100 &&
                                                            script.step < 250));
                      script.Meet();
                    }};
  const Trial::Outcome outcome = trial.Run(true);
  EXPECT_EQ(Gist(outcome.live), "");
  ASSERT_EQ(Gist(outcome.verdict), "straggler/compute[3]");
  EXPECT_EQ(outcome.verdict.findings[0].figures.at("until_step"), 249);
}

TEST(Stragglers, OneFastRankAmongThreeMakesNoStragglersOfTheOthers) {
  const Trial trial{.ranks = 3, .body = [](Script& script, bool) {
                      script.Compute((script.rank == 0 ? 35 : 50) * Jitter(script));
                      script.Meet();
                    }};
  EXPECT_THAT(Gist(trial.Run(true).verdict), testing::Not(HasSubstr("straggler")));
}

TEST(Stragglers, MoreWorkThatDoesNotScaleAlikeInAllStagesBlamesNone) {
  for (const bool by_count : {true, false}) {
    const Trial trial{.onset = 60, .body = [&](Script& script, bool more) {
                        RunPipeline(script, 4, more && !by_count ? 40 : 10,
                                    more && by_count ? 16 : 4);
                        script.Compute(script.rank % 3 == 0 ? 30 : 5);
                      }};
    const Trial::Outcome outcome = trial.Run(true);
    EXPECT_THAT(Gist(outcome.verdict), testing::Not(HasSubstr("straggler")));
  }
}

TEST(Stragglers, ANodeThatHoldsAWholeStageIsHeldAgainstItsOwnPast) {
  Trial{.ranks_a_host = 2,
        .onset = 60,
        .body =
            [](Script& script, bool faulty) {
              const bool is_last = script.rank >= 2;
              script.OneForwardOneBackward(is_last ? script.rank - 2 : -1,
                                           is_last ? -1 : script.rank + 2, !is_last, 8,
                                           10 * Pace(script, faulty && is_last));
              script.Meet({.group = kPair});
            }}
      .Expect("straggler/compute[2,3]");
}

TEST(Stragglers, OneRankOfEachGroupThatLoadsOrWorksForItIsNone) {
  const auto with = [](const std::function<void(Script&, double)>& extra, int32_t slow_rank = -1) {
    return Trial{.ranks = 8, .ranks_a_host = 4, .body = [=](Script& script, bool faulty) {
                   if (faulty && script.rank % 2 == 0) extra(script, 20);
                   script.Meet({.op = Op::kBroadcast, .group = kPair});
                   script.Compute(50 * Pace(script, script.rank == slow_rank));
                   script.Meet();
                 }};
  };
  with(&Script::Load).Expect("slowdown/data[]");
  EXPECT_EQ(Gist(with(&Script::Compute).Run(true).verdict), "imbalance/stage[]");
  EXPECT_EQ(Gist(with(&Script::Compute, 4).Run(true).verdict),
            "straggler/compute[4]; imbalance/stage[]");
}

TEST(Stragglers, ARankThatHasCountedFewerStepsIsNotComparedWithEarlierOnes) {
  SimulatedJob job(4);
  for (int32_t number = 0; number < 4; ++number) {
    for (int step = 0; step < 500; ++step) {
      job[number].now_ns += (step < 400 ? 200 : 240) * kMillisecond;
      job[number].Run();
      if (number != 3 || step >= 400 || step % 100 < 85) job[number].EndStep();
    }
  }
  EXPECT_THAT(Gist(job.Judge()), testing::Not(HasSubstr("straggler")));
}

TEST(Stragglers, PiecesOfPipelinesOnOneNodeAreNotTakenForEachOther) {
  SimulatedTraining training(18);
  training.Run(60,
               [](Script& script) { RunPipeline(script, 6, script.rank % 6 == 2 ? 11.5 : 10); });
  Job job = training.job.Observe();
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    if (rank / 8 != 1) job.by_rank[rank] = nullptr;
  }
  EXPECT_THAT(Gist(Judge(job, Scope::kPresent)), testing::Not(HasSubstr("straggler")));
}

TEST(Stragglers, AOneOffMessageLeavesTheRolesAlone) {
  Trial{.ranks = 8,
        .body =
            [](Script& script, bool faulty) {
              for (int32_t rank = 1; rank < 8 && script.step == 5; ++rank) {
                if (script.rank == 0) script.Receive(rank);
                if (script.rank == rank) script.Send(0);
              }
              RunPipeline(script, 2, faulty && script.rank == 5 ? 13 : 10);
            }}
      .Expect("straggler/compute[5]");
}

TEST(Stragglers, StepsThatOnlySomeRanksTimedAreLeftOut) {
  SimulatedTraining training(4);
  training.Run(300, [](Script& script) {
    script.Compute(50 * Jitter(script));
    script.Collect(script.rank == 1 ? 15 : 0);
    script.Meet();
  });
  Job job = training.job.Observe();
  Digest sampled = *job.by_rank[1];
  for (StepSummary& step : sampled.summaries) {
    step.is_timed = Mix(step.number) % 4 == 0;
    if (step.is_timed == 0) step.gc = step.collective_wait = 0;
  }
  job.by_rank[1] = &sampled;
  const Verdict verdict = Judge(job, Scope::kWholeRun);
  ASSERT_EQ(Gist(verdict), "straggler/gc[1]");
  EXPECT_NEAR(*verdict.findings[0].cost, 15 / 65.0, 0.02);
}

TEST(Stragglers, NoRankIsInTwoFindings) {
  const Trial trial{
      .ranks = 8, .ranks_a_host = 2, .body = [](Script& script, bool) {
        script.Compute(50 * Pace(script, script.rank / 2 == 1, script.rank == 2 ? 0.4 : 0.1));
        script.Meet();
      }};
  EXPECT_EQ(Gist(trial.Run(true).verdict), "straggler/compute[2]; straggler/compute[3]");
}

}  // namespace
}  // namespace stepwatch
