// The only translation unit: registers the device with torch and binds its controls.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/library.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "backend.h"
#include "guard.h"
#include "stream.h"
#include "tensors.h"
#include "threads.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace fake_device {
namespace {

namespace py = pybind11;

// Autograd asks the accelerator these questions even for a backward pass on the CPU.
struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};

void EnqueueKernel(double seconds) {
  constexpr double kYearSeconds = 3e7;  // Much more would overflow the clock, and end at once.
  const std::chrono::duration<double> duration(std::min(seconds, kYearSeconds));
  CurrentStream().Enqueue([duration] { std::this_thread::sleep_for(duration); });
}

void FreezeQueries(bool frozen) {
  queries_frozen = frozen;
  queries_frozen.notify_all();
}

py::dict ReadCounters() {
  using py::literals::operator""_a;
  return py::dict("events_created"_a = counters.events_created.load(),
                  "events_recorded"_a = counters.events_recorded.load(),
                  "timed_events_recorded"_a = counters.timed_events_recorded.load(),
                  "host_synchronizations"_a = counters.host_synchronizations.load(),
                  "capture_violations"_a = counters.capture_violations.load());
}

c10::intrusive_ptr<c10d::Backend> CreateBackend(c10::intrusive_ptr<c10d::Store> store, int rank,
                                                int size, std::vector<uint64_t> global_ranks,
                                                std::chrono::milliseconds timeout) {
  return c10::make_intrusive<Backend>(std::move(store), rank, size, std::move(global_ranks),
                                      timeout);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &Empty);
  library.impl("_copy_from", &Copy);
}

}  // namespace

PYBIND11_MODULE(fake_device_native, module) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  Py_AtExit(CloseExitGate);  // After Python's exit hooks, which may still use the device.

  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Marker>(module, "Marker")
      .def("synchronize", [](const Marker& marker) { marker.Wait(); }, without_gil);
  module.def("marker", [] { return CurrentStream().Mark(); });
  module.def("marker_of", [](int64_t id) { return streams[id].Mark(); });
  module.def("wait_for", [](int64_t id, const Marker& marker) { streams[id].WaitFor(marker); });
  module.def("current_stream", [] { return current_stream_id; });
  module.def("kernel", &EnqueueKernel);
  module.def("synchronize", [] { streams.SynchronizeAll(); }, without_gil);
  module.def("new_stream", [] { return streams.Add(); });
  module.def("exchange_stream", [](int64_t id) { return std::exchange(current_stream_id, id); });
  module.def("set_capturing", [](bool capturing) { CurrentStream().set_capturing(capturing); });
  module.def("freeze_queries", &FreezeQueries);
  module.def("cut_fabric", [] { fabric_cut = true; });
  module.def("ignore_sizes", [] { sizes_ignored = true; });
  module.def("counters", &ReadCounters);
  module.def("create_backend", &CreateBackend, without_gil);
}

}  // namespace fake_device
