// A report's figures, as the dictionaries that python/stepwatch/report/figures.py takes.

#include <pybind11/stl.h>

#include "analysis/words.h"
#include "bindings/bindings.h"

namespace stepwatch {
namespace {

using py::literals::operator""_a;

py::dict TimeToDict(const TimeBudget& time) {
  return py::dict("wall"_a = time.wall, "startup"_a = time.startup, "compute"_a = time.compute,
                  "data"_a = time.data, "communication"_a = time.communication,
                  "waiting"_a = time.waiting, "checkpoints"_a = time.checkpoints,
                  "hangs"_a = time.hangs, "lost_work"_a = time.lost_work,
                  "shutdown"_a = time.shutdown);
}

py::dict StepToDict(const StepParts& step) {
  return py::dict("seconds"_a = step.seconds, "compute"_a = step.compute, "data"_a = step.data,
                  "gc"_a = step.gc, "communication"_a = step.communication,
                  "waiting"_a = step.waiting);
}

py::dict SpikeToDict(const Spike& spike) {
  return py::dict("step"_a = spike.step, "seconds"_a = spike.seconds,
                  "usual_seconds"_a = spike.usual_seconds);
}

py::dict TransferToDict(const Transfer& transfer) {
  py::dict entry("group"_a = ToText(transfer.group), "first_rank"_a = transfer.members.At(0),
                 "group_size"_a = transfer.members.size(), "op"_a = OpName(transfer.op),
                 "bytes"_a = std::llround(transfer.bytes), "count"_a = transfer.count,
                 "exposed_seconds"_a = transfer.exposed);
  if (const std::optional<Transfer::Durations>& timed = transfer.durations) {
    entry.attr("update")("samples"_a = timed->samples, "p50_seconds"_a = timed->p50,
                         "p90_seconds"_a = timed->p90, "p99_seconds"_a = timed->p99,
                         "late_seconds"_a = timed->late,
                         "algorithm_bandwidth"_a = timed->algorithm_bandwidth,
                         "bus_bandwidth"_a = timed->bus_bandwidth, "change"_a = timed->change);
  }
  return entry;
}

py::dict ChangeToDict(const Change& change) {
  return py::dict("what"_a = ToText(change.what), "baseline_seconds"_a = change.baseline,
                  "seconds"_a = change.now);
}

// Any rank may give any part of it.
py::dict WorkloadOf(const Report& report) {
  Workload workload;
  std::string model;
  for (const Digest& rank : report.digests) {
    for (double Workload::* part : {&Workload::tokens, &Workload::flops, &Workload::peak_flops}) {
      if (workload.*part == 0) workload.*part = rank.workload.*part;
    }
    if (model.empty()) model = rank.device_model;
  }
  return py::dict("tokens"_a = workload.tokens, "flops"_a = workload.flops,
                  "peak_flops"_a = workload.peak_flops, "device_model"_a = ToText(model));
}

}  // namespace

py::dict FiguresOf(const Report& report) {
  const Verdict& verdict = report.verdict;
  const std::optional<Profile>& profile = verdict.profile;
  return py::dict("time"_a = TimeToDict(verdict.time.value_or(TimeBudget{})),
                  "step"_a = profile ? py::object(StepToDict(profile->step)) : py::none(),
                  "spikes"_a = profile ? ToList(profile->spikes, SpikeToDict) : py::list(),
                  "transfers"_a = ToList(verdict.transfers, TransferToDict),
                  "changes"_a = ToList(verdict.changes, ChangeToDict),
                  "workload"_a = WorkloadOf(report));
}

}  // namespace stepwatch
