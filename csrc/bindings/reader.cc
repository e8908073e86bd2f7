// Reports and findings, as the dictionaries that python/stepwatch/report/model.py takes.

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <algorithm>
#include <cmath>

#include "analysis/saves.h"
#include "analysis/speed/speed.h"
#include "analysis/speed/time_budget.h"
#include "analysis/words.h"
#include "bindings/bindings.h"
#include "watch/replay.h"
#include "watch/skimming.h"

namespace stepwatch {
namespace {

using py::literals::operator""_a;

py::dict FrameToDict(const Frame& frame) {
  return py::dict("file"_a = ToText(frame.file), "function"_a = ToText(frame.function),
                  "line"_a = frame.line);
}

std::optional<double> TimeIfKnown(int64_t nanoseconds) {
  return nanoseconds == 0 ? std::nullopt : std::optional(Seconds(nanoseconds));
}

py::dict OperationToDict(const Digest& rank, const Group& group, const Operation& operation) {
  constexpr const char* kStates[] = {"enqueued", "reached", "finished", "failed", "unknown"};
  const std::optional<Frame> site = UserFrame(rank, SiteStack(rank, operation.site));
  return py::dict(
      "group"_a = ToText(group.name), "seq"_a = operation.seq, "op"_a = OpName(operation.op),
      "dtype"_a = operation.bytes > 0 ? py::cast(DtypeName(operation.dtype)) : py::none(),
      "bytes"_a = operation.bytes,
      "peer"_a = operation.peer == kNoPeer ? std::nullopt : std::optional(operation.peer),
      "step"_a = operation.step, "site"_a = site ? py::object(FrameToDict(*site)) : py::none(),
      "state"_a = kStates[std::min(static_cast<size_t>(operation.state), std::size(kStates) - 1)],
      "enqueued"_a = TimeIfKnown(operation.enqueued_ns),
      "reached"_a = TimeIfKnown(operation.reached_ns),
      "finished"_a = TimeIfKnown(operation.finished_ns),
      "finish_is_bound"_a = (operation.flags & kFinishIsBound) != 0);
}

py::list OperationsOf(const Report& report, size_t index) {
  const Digest& rank = report.digests.at(index);
  py::list operations;
  for (const GroupState& group : rank.groups) {
    for (const Operation& operation : group.operations) {
      if (operation.op != Op::kJoin) {
        operations.append(OperationToDict(rank, group.group, operation));
      }
    }
  }
  return operations;
}

py::list StepsOf(const Report& report, size_t index) {
  return ToList(report.digests.at(index).summaries, [](const StepSummary& step) {
    const auto seconds = [&](float part) {
      return step.is_timed != 0 ? std::optional(part) : std::nullopt;
    };
    return py::dict("step"_a = step.number, "seconds"_a = step.seconds,
                    "waiting_seconds"_a = seconds(step.waiting()),
                    "data_seconds"_a = seconds(step.data), "gc_seconds"_a = seconds(step.gc));
  });
}

py::dict WritesToDict(const Checkpoints& written) {
  return py::dict("saves"_a = written.saves, "last_step"_a = written.written_step,
                  "bytes"_a = written.bytes, "bytes_per_second"_a = BytesPerSecond(written),
                  "p99_seconds"_a = Seconds(written.p99_ns),
                  "slowest_seconds"_a = Seconds(written.slowest_ns));
}

py::object CheckpointOf(const Report& report) {
  const std::optional<Commit>& commit = report.verdict.checkpoint;
  if (!commit) return py::none();
  return py::dict("step"_a = commit->step, "path"_a = ToText(commit->path));
}

py::list RanksOf(const Report& report) {
  std::map<int32_t, std::pair<const RoleScores*, const RankScore*>> scores;
  for (const RoleScores& role : report.verdict.roles) {
    for (const RankScore& score : role.ranks) scores[score.rank] = {&role, &score};
  }
  return ToList(report.digests, [&](const Digest& rank) {
    py::dict entry("rank"_a = rank.identity.rank, "host"_a = ToText(rank.identity.host),
                   "pid"_a = rank.identity.pid, "steps"_a = rank.steps,
                   "collectives"_a = rank.operations);
    if (!rank.identity.origin.pod.empty()) entry["pod"] = ToText(rank.identity.origin.pod);
    if (!rank.device.empty()) entry["device"] = ToText(rank.device);
    if (rank.checkpoints.saves > 0) entry["writes"] = WritesToDict(rank.checkpoints);
    if (const auto [role, score] = scores[rank.identity.rank]; role != nullptr) {
      entry["role"] = ToText(role->name);
      entry["z_score"] = score->z_score;
      entry["own_change"] = score->own_change;
      if (std::isfinite(score->own_seconds)) entry["own_seconds"] = score->own_seconds;
    }
    return entry;
  });
}

py::dict OutcomeOf(const Report& report) {
  const LostWork lost = WorkSinceCheckpoint(JobOf(report), report.verdict);
  const bool is_finished = std::ranges::all_of(report.digests, [](const Digest& rank) {
    const std::optional<Exit>& exit = rank.exit;
    if (exit && exit->status_known) return exit->code == 0 && exit->signal == 0;
    return rank.left_ns != 0 && !rank.raised;
  });
  return py::dict("is_finished"_a = is_finished, "lost_steps"_a = lost.steps,
                  "lost_seconds"_a = lost.seconds);
}

py::object LabelOf(const std::filesystem::path& path) {
  const std::optional<FileLabel> label = [&] {
    const py::gil_scoped_release unlocked;
    return ReadLabel(path);
  }();
  if (!label) return py::none();
  const Origin& origin = label->identity.origin;
  return py::dict("launch"_a = ToText(origin.launch), "node"_a = ToText(origin.node),
                  "job"_a = ToText(origin.job), "began_at"_a = origin.began_at,
                  "host"_a = ToText(label->identity.host),
                  "world_size"_a = label->identity.world_size, "ranks"_a = label->ranks,
                  "written_ns"_a = label->written_ns);
}

using PathAndName = std::pair<std::filesystem::path, std::string>;

Report ReadNamedFiles(const std::vector<std::vector<PathAndName>>& named, bool only_outcome) {
  std::vector<NodeFiles> nodes;
  for (const std::vector<PathAndName>& segments : named) {
    NodeFiles& files = nodes.emplace_back();
    for (const auto& [path, name] : segments) files.push_back({path, name});
  }
  return ReadReport(nodes, only_outcome ? Depth::kOutcome : Depth::kEverything);
}

}  // namespace

py::dict ToDict(const Finding& finding) {
  return py::dict(
      "id"_a = finding.id, "kind"_a = finding.kind,
      "severity"_a = finding.critical ? "critical" : "warning", "ranks"_a = finding.ranks,
      "step"_a = finding.step, "cause"_a = finding.cause, "summary"_a = ToText(finding.summary),
      "evidence"_a = ToList(finding.evidence, ToText), "advice"_a = ToText(finding.advice),
      "detected_at"_a = finding.detected_at, "at"_a = ToText(finding.at),
      "waiting"_a = ToText(finding.waiting), "suspects"_a = finding.suspects,
      "busiest"_a = finding.busiest, "cost"_a = finding.cost,
      "location"_a = finding.location ? py::object(FrameToDict(*finding.location)) : py::none(),
      "stack"_a = ToList(finding.stack, FrameToDict), "figures"_a = finding.figures,
      "job_id"_a = finding.job_id.empty() ? py::object(py::none()) : ToText(finding.job_id),
      "hosts"_a = ToList(finding.hosts, ToText), "pods"_a = ToList(finding.pods, ToText));
}

void BindReader(py::module_& module) {
  // Paths in the message need not be valid UTF-8.
  static const py::handle error =
      py::exception<UnreadableRecord>(module, "UnreadableRecord").release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(std::move(thrown));
    } catch (const UnreadableRecord& unreadable) {
      py::set_error(error, ToText(unreadable.what()));
    }
  });
  module.attr("DEFAULT_WARN_AFTER") = Seconds(Limits().warn_after_ns);
  module.attr("DEFAULT_STRAGGLER_THRESHOLD") = Limits().straggler_threshold;

  py::class_<Report>(module, "Report")
      .def_readonly("world_size", &Report::world_size)
      .def("ranks", RanksOf)
      .def("checkpoint", CheckpointOf)
      .def("outcome", OutcomeOf)
      .def("figures", FiguresOf)
      .def("compare_with", py::overload_cast<Report&, const Report&>(CompareWithBaseline))
      .def("operations", OperationsOf)
      .def("steps", StepsOf)
      .def("findings", [](const Report& report) { return ToList(report.verdict.findings, ToDict); })
      .def("notes", [](const Report& report) { return ToList(report.verdict.notes, ToText); })
      .def("roles", [](const Report& report) {
        return ToList(report.verdict.roles, [](const RoleScores& role) {
          return py::dict(
              "name"_a = ToText(role.name), "cv"_a = role.cv,
              "ranks"_a = ToList(role.ranks, [](const RankScore& score) { return score.rank; }));
        });
      });
  module.attr("LARGEST_RECORD_FILE") = kLargestFileBytes;
  module.def("read_report", ReadNamedFiles, py::call_guard<py::gil_scoped_release>());
  module.def("read_label", LabelOf);
  module.def("count_intact_bytes", CountIntactBytes, py::call_guard<py::gil_scoped_release>());

  module.def("find_stragglers", [](const py::buffer& seconds, const std::vector<std::string>& roles,
                                   double threshold) {
    const py::buffer_info view = seconds.request();
    if (!view.item_type_is_equivalent_to<double>() ||
        PyBuffer_IsContiguous(view.view(), 'C') == 0 || roles.empty()) {
      throw py::type_error("expected contiguous float64 values, and a role for each rank");
    }
    const auto* values = static_cast<const double*>(view.ptr);
    return ToList(JudgeOwnTimes({values, values + view.size}, roles, threshold), ToDict);
  });
}

}  // namespace stepwatch
