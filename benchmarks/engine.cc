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

// Through their bytes, as the reader gets them, and not strewn over the simulation's heap.
template <class Simulate>
void TimeJudging(benchmark::State& state, Simulate simulate) {
  std::string bytes;
  simulate([&](SimulatedJob& job) {
    for (SimulatedRank& rank : job) Encoder(bytes).Put(rank.Observe());
  });
  std::deque<Digest> digests;
  std::vector<const Digest*> pointers;
  for (Decoder decoder(bytes); !decoder.done();) {
    pointers.push_back(&digests.emplace_back(decoder.Read<Digest>()));
  }
  const Job job = JobOf(pointers, {});
  state.SetLabel(Gist(Judge(job, Scope::kWholeRun)));
  for ([[maybe_unused]] const auto _ : state) {
    benchmark::DoNotOptimize(Judge(job, Scope::kWholeRun));
  }
}

void JudgeHangAfter100Steps(benchmark::State& state) {
  TimeJudging(state, [size = static_cast<int32_t>(state.range(0))](auto record) {
    SimulatedJob simulated(size);
    for (SimulatedRank& rank : simulated) rank.Run({.op = Op::kJoin});
    simulated.Train(100);
    for (int32_t rank = 1; rank < size; ++rank) simulated[rank].Enter();
    simulated.Pass(60 * kSecond);
    record(simulated);
  });
}
BENCHMARK(JudgeHangAfter100Steps)
    ->Arg(8)
    ->Arg(1024)
    ->Arg(16384)
    ->Iterations(20)
    ->Unit(benchmark::kMillisecond);

// Tensor parallel in pairs and data parallel across them, with one rank a fifth slower.
void JudgeSpeedAfter100Steps(benchmark::State& state) {
  const auto size = static_cast<int32_t>(state.range(0));
  std::mt19937 random(1);
  std::lognormal_distribution<double> noise(0, static_cast<double>(state.range(1)) / 100);
  TimeJudging(state, [&](auto record) {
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
    record(training.job);
  });
}
BENCHMARK(JudgeSpeedAfter100Steps)
    ->ArgNames({"ranks", "noise_percent"})
    ->ArgsProduct({{8, 1024, 16384}, {1, 15}})
    ->Iterations(20)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace stepwatch
