// Runs one job with a fault and without, so that a finding's cost can be held against the truth.
#pragma once

#include <gmock/gmock.h>

#include <random>

#include "simulated_training.h"

namespace stepwatch {

// A factor near 1 that depends only on its arguments, so that both runs get the same.
inline double Jitter(const Script& script, double sigma = 0.01, int salt = 0) {
  std::minstd_rand random(Mix(Mix(Mix(script.rank) + script.step) + salt) % 2'000'000'000 + 1);
  return std::exp(std::normal_distribution<double>(0, sigma)(random));
}

struct Trial {
  int32_t ranks = 4;
  int32_t ranks_a_host = 1;
  int steps = 120;
  int onset = 0;
  // Group 2 has pairs of neighbours, and group 3 every other rank.
  std::function<void(Script&, bool faulty)> body;

  struct Outcome {
    Verdict verdict;
    Verdict live;
    double step_seconds = 0;
  };

  Outcome Run(bool faulty) const {
    SimulatedTraining training(ranks, ranks_a_host);
    training.Split("pair", [](int32_t rank) { return rank / 2; });
    training.Split("dp", [](int32_t rank) { return rank % 2; });
    if (onset > 0) training.Run(onset, [&](Script& script) { body(script, false); });
    const double seconds = training.Run(steps, [&](Script& script) { body(script, faulty); });
    return {training.job.Judge(), Judge(training.job.Observe(), Scope::kPresent), seconds};
  }

  // The healthy run must be quiet, and the faulty one must give this one finding, live too.
  Finding Expect(const std::string& gist) const {
    const Outcome healthy = Run(false);
    const Outcome faulty = Run(true);
    EXPECT_EQ(Gist(healthy.verdict), "");
    EXPECT_EQ(Gist(faulty.verdict), gist);
    EXPECT_EQ(Gist(faulty.live), gist);
    if (faulty.verdict.findings.empty()) return {};
    const Finding& finding = faulty.verdict.findings.front();
    const double cost = 1 - healthy.step_seconds / faulty.step_seconds;
    EXPECT_NEAR(finding.cost.value_or(0), cost, cost / 5) << finding.summary;
    if (onset > 0) {
      EXPECT_NEAR(finding.step.value_or(0), onset, 3);
    }
    return finding;
  }
};

constexpr uint32_t kPair = 2;
constexpr uint32_t kEveryOther = 3;

// Stages are neighbours; the replicas of a stage meet afterwards only if there are two stages.
inline void RunPipeline(Script& script, int32_t stages, double ms_each, int micro_batches = 8) {
  const int32_t stage = script.rank % stages;
  script.OneForwardOneBackward(stage > 0 ? script.rank - 1 : -1,
                               stage + 1 < stages ? script.rank + 1 : -1, stages - 1 - stage,
                               micro_batches, ms_each * Jitter(script));
  if (stages == 2) script.Meet({.group = kEveryOther}, 3);
  script.Meet();
}

}  // namespace stepwatch
