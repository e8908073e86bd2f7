// A rank's side: plain functions, since there is one recorder for each process.

#include "recorder/recorder.h"

#include <pybind11/native_enum.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <sys/mman.h>

#include <set>

#include "bindings/bindings.h"
#include "checkpoint/loss_guard.h"
#include "recorder/held_signals.h"
#include "recorder/process_hooks.h"
#include "watch/node.h"

namespace stepwatch {
namespace {

Recorder* recorder = nullptr;
PyObject* after_step = nullptr;

Recorder& Current() {
  if (recorder == nullptr) throw std::logic_error("the recorder has not been started");
  return *recorder;
}

// Called on every step, batch or collection, so they skip pybind11's dispatcher, which costs more.
PyObject* BeginStep(PyObject* /*module*/, PyObject* /*unused*/) {
  if (recorder != nullptr) recorder->BeginStep();
  Py_RETURN_NONE;
}

PyObject* FollowStep(bool has_ended) {
  if (has_ended && after_step != nullptr && recorder->active()) {
    return PyObject_CallNoArgs(after_step);
  }
  Py_RETURN_NONE;
}

PyObject* EndStep(PyObject* /*module*/, PyObject* completed) {
  return FollowStep(recorder != nullptr && recorder->EndStep(completed == Py_True));
}

PyObject* InferStep(PyObject* /*module*/, PyObject* /*unused*/) {
  return FollowStep(recorder != nullptr && recorder->InferStep());
}

// Checkpoints are guarded also in a job that is not recorded.
PyObject* AddLoss(PyObject* /*module*/, PyObject* number) {
  const double value = PyFloat_AsDouble(number);
  if (PyErr_Occurred() != nullptr) return nullptr;
  const int64_t given_ns = MonotonicNs();
  if (recorder != nullptr) recorder->AddLoss(value, given_ns);
  checkpoint::LossGuard::OfProcess().Observe(value, given_ns);
  Py_RETURN_NONE;
}

PyObject* AddDeviceLoss(PyObject* /*module*/, PyObject* address) {
  void* tensor = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred() != nullptr) return nullptr;
  if (recorder != nullptr) recorder->AddDeviceLoss(tensor);
  Py_RETURN_NONE;
}

PyObject* BeginPhase(PyObject* /*module*/, PyObject* arguments) {
  uint32_t label = 0;
  PhaseKind kind{};
  double timeout_seconds = 0;
  if (PyArg_ParseTuple(arguments, "Iid", &label, &kind, &timeout_seconds) == 0) return nullptr;
  if (recorder != nullptr) recorder->BeginPhase(label, kind, Nanoseconds(timeout_seconds));
  Py_RETURN_NONE;
}

PyObject* EndPhase(PyObject* /*module*/, PyObject* arguments) {
  uint32_t label = 0;
  PhaseKind kind{};
  if (PyArg_ParseTuple(arguments, "Ii", &label, &kind) == 0) return nullptr;
  if (recorder != nullptr) recorder->EndPhase(label, kind);
  Py_RETURN_NONE;
}

PyObject* EndBackward(PyObject* /*module*/, PyObject* /*unused*/) {
  if (recorder != nullptr) recorder->EndBackward();
  Py_RETURN_NONE;
}

PyObject* BeginStreamWait(PyObject* /*module*/, PyObject* arguments) {
  int device_index = 0;
  long long stream_id = 0;
  if (PyArg_ParseTuple(arguments, "iL", &device_index, &stream_id) == 0) return nullptr;
  return PyBool_FromLong(recorder != nullptr && recorder->BeginStreamWait(device_index, stream_id));
}

PyObject* EndStreamWait(PyObject* /*module*/, PyObject* /*unused*/) {
  if (recorder != nullptr) recorder->EndStreamWait();
  Py_RETURN_NONE;
}

bool IsFullCollection(PyObject* info) {
  static PyObject* const key = PyUnicode_InternFromString("generation");
  PyObject* generation = PyDict_GetItem(info, key);
  return generation != nullptr && PyLong_Check(generation) && PyLong_AsLong(generation) == 2;
}

PyObject* OnCollection(PyObject* /*module*/, PyObject* arguments) {
  PyObject* phase = nullptr;
  PyObject* info = nullptr;
  if (PyArg_ParseTuple(arguments, "UO", &phase, &info) == 0) return nullptr;
  if (recorder == nullptr) Py_RETURN_NONE;
  PyUnicode_CompareWithASCIIString(phase, "start") == 0
      ? recorder->BeginCollection(IsFullCollection(info))
      : recorder->EndCollection();
  Py_RETURN_NONE;
}

PyMethodDef hot_functions[] = {{"begin_step", BeginStep, METH_NOARGS, nullptr},
                               {"end_step", EndStep, METH_O, nullptr},
                               {"infer_step", InferStep, METH_NOARGS, nullptr},
                               {"add_loss", AddLoss, METH_O, nullptr},
                               {"add_device_loss", AddDeviceLoss, METH_O, nullptr},
                               {"begin_phase", BeginPhase, METH_VARARGS, nullptr},
                               {"end_phase", EndPhase, METH_VARARGS, nullptr},
                               {"end_backward", EndBackward, METH_NOARGS, nullptr},
                               {"begin_stream_wait", BeginStreamWait, METH_VARARGS, nullptr},
                               {"end_stream_wait", EndStreamWait, METH_NOARGS, nullptr},
                               {"on_collection", OnCollection, METH_VARARGS, nullptr},
                               {}};

void BindGroups(py::module_& module) {
  const py::class_<GroupCounters> group(module, "Group");
  const py::class_<OpRef> join(module, "Join");
  module.def(
      "declare_group",
      [](const std::string& name, const py::str& description, const std::vector<int32_t>& ranks,
         size_t size, bool is_default) {
        return Current().DeclareGroup(name, ToBytes(description), ranks, size, is_default);
      },
      py::return_value_policy::reference);
  module.def("begin_generation",
             [](uint32_t generation) { Current().BeginGeneration(generation); });
  module.def("name_group", [](GroupCounters* group, const std::string& name) {
    Current().NameGroup(group, name);
  });
  module.def("begin_join", [](GroupCounters* group) { return Current().BeginJoin(group); });
  module.def("finish_join",
             [](OpRef join) { Current().FollowUp(EventKind::kFinished, join, 0, 0); });
  module.def("fail_join", [](OpRef join, bool timed_out) {
    Current().FollowUp(EventKind::kFailed, join, timed_out ? kTimedOut : 0, 0);
  });
  module.def("reject_join",
             [](OpRef join) { Current().FollowUp(EventKind::kRejected, join, 0, 0); });
}

void BindCheckpointNotes(py::module_& module) {
  using py::literals::operator""_a;
  module.def(
      "checkpoint_written",
      [](int64_t step, int64_t bytes, double seconds, double p99_seconds, double slowest_seconds) {
        Current().CheckpointWritten(step, bytes, Nanoseconds(seconds), Nanoseconds(p99_seconds),
                                    Nanoseconds(slowest_seconds));
      },
      "step"_a, "bytes"_a, "seconds"_a, "p99_seconds"_a, "slowest_seconds"_a);
  module.def(
      "checkpoint_committed",
      [](int64_t step, const py::str& path, int64_t captured_ns) {
        Current().CheckpointCommitted({step, ToBytes(path), captured_ns});
      },
      "step"_a, "path"_a, "captured_ns"_a = 0);
}

void BindStops(py::module_& module) {
  py::native_enum<Stop::Cause>(module, "StopCause", "enum.IntEnum")
      .value("NONE", Stop::Cause::kNone)
      .value("SIGNAL", Stop::Cause::kSignal)
      .value("REQUEST", Stop::Cause::kRequest)
      .value("EVICTION", Stop::Cause::kEviction)
      .finalize();
  module.def("note_stop", [](Stop::Cause cause, int32_t signal, std::optional<int64_t> step) {
    Current().Add(Stop{MonotonicNs(), cause, signal, step});
  });
  module.def("hold_signals", [](double grace_seconds, pid_t launcher, pid_t monitor) {
    HoldSignals(Nanoseconds(grace_seconds), launcher, monitor);
  });
  module.def("held_signal", HeldSignal);
  module.def("forget_held_signal", ForgetHeldSignal);
  module.def("shield_worker", ShieldWorker);
  module.def("hosts_of_other_nodes", [](Node& node) {
    Job job;
    job.by_rank.resize(node.Numbers().size() + node.others().CountRanks() +
                       std::max<int64_t>(node.CountUnseenRanks(), 0));
    node.others().AddTo(job);
    std::set<std::string> hosts;
    for (const Digest* rank : job.by_rank) {
      if (rank != nullptr) hosts.insert(rank->identity.host);
    }
    return ToList(hosts, ToText);
  });
}

}  // namespace

void BindRecorder(py::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), hot_functions) != 0) throw py::error_already_set();
  BindGroups(module);
  BindCheckpointNotes(module);
  BindStops(module);
  module.attr("USER_PHASE") = static_cast<int>(PhaseKind::kUser);
  module.attr("DATA_PHASE") = static_cast<int>(PhaseKind::kData);
  module.attr("CHECKPOINT_PHASE") = static_cast<int>(PhaseKind::kCheckpoint);
  module.attr("LOAD_PHASE") = static_cast<int>(PhaseKind::kLoad);

  module.def("start_recorder", [](int32_t world_size,
                                  const std::vector<std::filesystem::path>& framework_paths) {
    recorder = new Recorder(world_size, {framework_paths.begin(), framework_paths.end()});
    return recorder->ring().fd();
  });
  module.def("load_adapter",
             [](const std::filesystem::path& path) { Current().LoadAdapter(path); });
  // conda's Python has no os.memfd_create.
  module.def("create_memory_file",
             [](const char* name) { return CheckErrno(memfd_create(name, MFD_CLOEXEC), name); });
  module.def("install_process_hooks",
             [](int dump_signal) { InstallProcessHooks(&Current(), dump_signal); });
  module.def("cuda_initialized", [] {
    if (Adapter* adapter = Current().adapter()) adapter->CudaInitialized();
  });
  module.def("stop_polling", [] {
    if (Adapter* adapter = Current().adapter()) adapter->StopPolling();
  });

  module.def("call_after_steps",
             [](py::object callback) { after_step = callback.release().ptr(); });
  module.def("set_workload", [](double tokens, double flops, double peak_flops) {
    Current().SetWorkload({tokens, flops, peak_flops});
  });
  module.def("name_device_model", [](const std::string& device, const py::str& model) {
    Current().NameDeviceModel(device, ToBytes(model));
  });
  module.def("last_step", [] { return Current().last_step(); });
  module.def("set_step", [](int64_t number) { Current().SetStep(number); });
  module.def("set_role", [](const py::str& name) { Current().Add(Role{ToBytes(name)}); });
  module.def("label", [](const py::str& text) { return Current().LabelFor(ToBytes(text)); });
  module.def("graph_replayed", [] { Current().GraphReplayed(); });
  module.def("leave", [] { Current().Leave(); });
  module.def("raised", [](const py::str& type, const py::str& message, const py::list& stack,
                          bool uncaught) {
    Current().Add(Raised{MonotonicNs(), ToBytes(type), ToBytes(message), ToStack(stack), uncaught});
  });
}

}  // namespace stepwatch
