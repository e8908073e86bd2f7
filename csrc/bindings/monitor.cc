// The monitor's side.

#include <pybind11/chrono.h>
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
  py::enum_<Teardown::Reason>(module, "Reason")
      .value("LAUNCHER_SIGNALLED", kLauncherSignalled)
      .value("LAUNCHER_SAW_FAILURE", kLauncherSawFailure)
      .value("DEADLOCK", kDeadlock)
      .value("HANG_TIMEOUT", kHangTimeout)
      .value("STARTUP_TIMEOUT", kStartupTimeout);
  py::class_<Verdict>(module, "Verdict")
      .def_readonly("end", &Verdict::end)
      .def_property_readonly("findings", [](const Verdict& verdict) {
        py::list findings;
        for (const Finding& finding : verdict.findings) findings.append(ToDict(finding));
        return findings;
      });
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
  py::class_<Node>(module, "Node")
      .def(py::init([](const std::filesystem::path& run, const std::string& launch,
                       const std::string& name, const Limits& limits, bool is_only_node) {
        return std::make_unique<Node>(JournalLocation{run, launch, name}, limits, is_only_node);
      }))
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
      .def("judge",
           [](Node& node, bool whole_run) {
             return node.Judge(whole_run ? Scope::kWholeRun : Scope::kPresent);
           })
      .def("steps", &Node::Steps)
      .def("running", &Node::Running)
      .def("wake_descriptors", &Node::WakeDescriptors)
      .def("flush", &Node::Flush, Unlocked())
      .def("close", &Node::Close, Unlocked())
      .def("is_writing", &Node::is_writing)
      .def("storage_error", &Node::storage_error);
}

}  // namespace stepwatch
