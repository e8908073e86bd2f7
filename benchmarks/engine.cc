// The parts that need no torch: the ring and both stages of the analysis.

#include <benchmark/benchmark.h>

#include <random>

#include "record/ring.h"
#include "simulated_training.h"

namespace stepwatch {
namespace {

void AppendEvent(benchmark::State& state) {
  RingWriter ring;
  for ([[maybe_unused]] const auto _ : state) {
    benchmark::DoNotOptimize(ring.Append({.time_ns = MonotonicNs()}));
  }
}
BENCHMARK(AppendEvent);

void DigestStepOf100Collectives(benchmark::State& state) {
  Digester digester({});
  digester.Apply(Group{1, 1, 1, true, "default", {{{0, 8, 1}}}});
  EventRun run;
  for ([[maybe_unused]] const auto _ : state) {
    run = {run.first_index + run.events.size(), {}};
    for (uint32_t i = 0; i < 100; ++i) {
      const auto id = static_cast<uint32_t>(run.first_index) + 2 * i;
      run.events.push_back(
          {.time_ns = id + 1, .seq = id, .site = i, .group = 1, .kind = EventKind::kEnqueued});
      run.events.push_back(
          {.time_ns = id + 2, .seq = id, .group = 1, .kind = EventKind::kFinished});
    }
    run.events.push_back({.time_ns = run.events.back().time_ns, .kind = EventKind::kStepEnded});
    digester.Apply(run);
  }
}
BENCHMARK(DigestStepOf100Collectives)->Unit(benchmark::kMicrosecond);

void JudgeHangAfter100Steps(benchmark::State& state) {
  const auto size = static_cast<int32_t>(state.range(0));
  SimulatedJob simulated(size);
  simulated.Train(100);
  for (int32_t rank = 1; rank < size; ++rank) simulated[rank].Enter();
  simulated.Pass(60 * kSecond);
  const Job job = simulated.Observe();
  for ([[maybe_unused]] const auto _ : state) {
    benchmark::DoNotOptimize(Judge(job, Scope::kWholeRun));
  }
}
BENCHMARK(JudgeHangAfter100Steps)->Arg(8)->Arg(1024)->Arg(16384)->Unit(benchmark::kMillisecond);

// Tensor parallel in pairs and data parallel across them, with one rank a fifth slower.
void JudgeSpeedAfter100Steps(benchmark::State& state) {
  const auto size = static_cast<int32_t>(state.range(0));
  std::mt19937 random(1);
  std::lognormal_distribution<double> noise(0, static_cast<double>(state.range(1)) / 100);
  SimulatedTraining training(size, 8);
  const uint32_t pair = training.Split("tp", [](int32_t rank) { return rank / 2; });
  for (SimulatedRank& rank : training.job) {
    for (const uint32_t group : {kWorld, pair}) rank.Run({.op = Op::kJoin, .group = group});
  }
  training.Run(101, [&](Script& script) {
    script.Load(1);
    script.Compute((script.rank == 5 ? 120 : 100) * noise(random));
    script.Meet({.group = pair, .bytes = 1 << 20}, 1);
    script.Meet({.bytes = 1 << 24, .line = 11}, 5);
  });
  const Job job = training.job.Observe();
  state.SetLabel(Gist(Judge(job, Scope::kWholeRun)));
  for ([[maybe_unused]] const auto _ : state) {
    benchmark::DoNotOptimize(Judge(job, Scope::kWholeRun));
  }
}
BENCHMARK(JudgeSpeedAfter100Steps)
    ->ArgNames({"ranks", "noise_percent"})
    ->ArgsProduct({{8, 1024, 16384}, {1, 15}})
    ->MinTime(1)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace stepwatch
