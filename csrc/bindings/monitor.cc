// The monitor's side.

#include <pybind11/chrono.h>
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/bindings.h"
#include "telemetry/procfs.h"
#include "watch/node.h"

namespace stepwatch {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;

void BindSamples(py::module_& module) {
  py::class_<ProcessState>(module, "ProcessState")
      .def("add_thread",
           [](ProcessState& process, const py::str& name, bool is_main, bool holds_gil,
              const py::list& stack) {
             process.threads.push_back({ToBytes(name), is_main, holds_gil, ToStack(stack)});
           })
      .def("set_native_stack", [](ProcessState& process,
                                  const py::list& stack) { process.native_stack = ToStack(stack); })
      .def_property_readonly("is_stopped", [](const ProcessState& process) {
        return process.state == 'T' || process.state == 't';
      });
  module.def("inspect_process", [](int32_t pid) { return ProcFs().Inspect(pid); }, Unlocked());
  module.def("descendants", [](int32_t pid) { return ProcFs().Descendants(pid); }, Unlocked());
  module.def("monotonic_ns", MonotonicNs);
}

void BindVerdict(py::module_& module) {
  using enum Teardown::Reason;
  py::native_enum<Teardown::Reason>(module, "Reason", "enum.Enum")
      .value("LAUNCHER_SIGNALLED", kLauncherSignalled)
      .value("LAUNCHER_SAW_FAILURE", kLauncherSawFailure)
      .value("DEADLOCK", kDeadlock)
      .value("HANG_TIMEOUT", kHangTimeout)
      .value("STARTUP_TIMEOUT", kStartupTimeout)
      .finalize();
  py::class_<Verdict>(module, "Verdict")
      .def_readonly("end", &Verdict::end)
      .def_readonly("is_troubled", &Verdict::is_troubled)
      .def_readonly("is_nearly_silent", &Verdict::is_nearly_silent)
      .def_property_readonly("findings", [](const Verdict& verdict) {
        py::list findings;
        for (const Finding& finding : verdict.findings) findings.append(ToDict(finding));
        return findings;
      });
}

std::pair<double, double> InSeconds(const Cadence& cadence) {
  return {Seconds(cadence.pulse_ns), Seconds(cadence.digests_ns)};
}

void BindExchange(py::module_& module, py::class_<Node>& node) {
  py::enum_<Detail>(module, "Detail")
      .value("NONE", Detail::kNone)
      .value("PULSE", Detail::kPulse)
      .value("ALL", Detail::kAll);
  module.def("cadence", [](int32_t world_size, size_t ranks_on_node) {
    return InSeconds(Cadence::Of(world_size, ranks_on_node));
  });
  node.def("note_failure",
           [](Node& self, bool will_restart) {
             self.NoteLauncher(will_restart ? Launchers::kRestarting : Launchers::kGivenUp);
           })
      .def("cadence", [](const Node& self) { return InSeconds(self.cadence()); })
      .def("write_bulletin",
           [](Node& self, Detail detail, int64_t orders_done, bool is_last) {
             return py::bytes(self.WriteBulletin(detail, orders_done, is_last));
           })
      .def("has_urgent_news", &Node::HasUrgentNews)
      .def("start_bulletins_over", [](Node& self) { self.bulletins().StartOver(); })
      .def("receive", &Node::Receive, Unlocked())
      .def("listen", &Node::Listen)
      .def("note_refusal", [](Node& self) { self.others().NoteRefusal(); })
      .def("count_unseen_ranks", &Node::CountUnseenRanks)
      .def("count_others", [](Node& self) { return self.others().size(); })
      .def("others_are_up_to_date", [](Node& self) { return self.others().AreUpToDate(); })
      .def("others_have_done",
           [](Node& self, int64_t order) { return self.others().HaveDone(order); })
      .def("others_are_gone", [](Node& self) { return self.others().AreGone(); });
}

}  // namespace

void BindMonitor(py::module_& module) {
  BindSamples(module);
  BindVerdict(module);
  py::class_<Identity>(module, "Identity")
      .def(py::init([](int32_t rank, int32_t world_size, int32_t pid, const py::str& host,
                       const std::vector<std::filesystem::path>& framework_paths) {
        return Identity{
            rank, world_size, pid, ToBytes(host), {framework_paths.begin(), framework_paths.end()}};
      }));
  py::class_<Limits>(module, "Limits")
      .def(py::init(
          [](double warn_after, double hang_timeout, double startup_timeout, double threshold) {
            return Limits{Nanoseconds(warn_after), Nanoseconds(hang_timeout),
                          Nanoseconds(startup_timeout), threshold};
          }));
  py::class_<Origin>(module, "Origin")
      .def(py::init([](const std::string& launch, const std::string& node, const py::str& job,
                       const py::str& pod, double began_at) {
        return Origin{launch, node, ToBytes(job), ToBytes(pod), began_at};
      }));
  py::class_<Node> node(module, "Node");
  BindExchange(module, node);
  node.def(py::init<const std::filesystem::path&, Origin, Limits, bool>())
      .def("expect", &Node::Expect)
      .def("give_up_on", &Node::GiveUpOn)
      .def("attach", &Node::Attach)
      .def("poll", py::overload_cast<>(&Node::Poll))
      .def("report_exit", &Node::ReportExit)
      .def("tear_down", &Node::TearDown)
      .def("announce", &Node::Announce)
      .def("add_sample",
           [](Node& node, int32_t rank, int64_t time_ns, const ProcessState& process,
              const std::vector<ProcessState>& workers, const std::vector<std::string>& unseen) {
             node.Add(rank, Sample{time_ns, process, workers, unseen});
           })
      .def("add_crash", [](Node& node, int32_t rank,
                           const py::list& stack) { node.Add(rank, Crash{ToStack(stack)}); })
      .def(
          "judge",
          [](Node& node, bool whole_run) {
            return node.Judge(whole_run ? Scope::kWholeRun : Scope::kPresent);
          },
          Unlocked())
      .def("steps", &Node::Steps)
      .def("ranks", &Node::Numbers)
      .def("running", &Node::Running)
      .def("wake_descriptors", &Node::WakeDescriptors)
      .def("flush", &Node::Flush, Unlocked())
      .def("close", &Node::Close, Unlocked())
      .def("is_writing", &Node::is_writing)
      .def("storage_error", &Node::storage_error);
}

}  // namespace stepwatch
