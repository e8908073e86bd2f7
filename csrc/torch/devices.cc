#include "torch/devices.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

namespace stepwatch {
namespace {

// Never a GPU without a context: recording an event there would create one.
std::optional<c10::Device> GpuInUse() {
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  const c10::impl::VirtualGuardImpl cuda(c10::DeviceType::CUDA);
  if (hooks.hasPrimaryContext(cuda.getDevice().index())) return cuda.getDevice();
  for (c10::DeviceIndex index = 0; index < cuda.deviceCount(); ++index) {
    if (hooks.hasPrimaryContext(index)) return c10::Device(c10::DeviceType::CUDA, index);
  }
  return std::nullopt;
}

}  // namespace

DeviceMarks& Devices::For(c10::Device device) {
  std::atomic<DeviceMarks*>& slot = by_index_[static_cast<uint8_t>(device.index())];
  if (DeviceMarks* marks = slot.load(std::memory_order_acquire)) return *marks;
  const std::lock_guard lock(creation_mutex_);
  if (slot == nullptr) slot = new DeviceMarks(sink_, device);
  return *slot;
}

// The first device that communicates; a process with several times its steps on that one.
void Devices::RunsSteps(DeviceMarks& marks) {
  if (chosen_by_collective_.load(std::memory_order_relaxed)) return;
  chosen_by_collective_ = true;
  stepping_ = &marks;
  sink_.UseDevice(marks.device().str().c_str());
}

bool Devices::HasDevice() {
  if (stepping_ == nullptr && cuda_initialized_) {
    try {
      if (const std::optional<c10::Device> gpu = GpuInUse()) {
        stepping_ = &For(*gpu);
        sink_.UseDevice(gpu->str().c_str());
      }
    } catch (const std::exception&) {
      cuda_initialized_ = false;  // steps stay on the host's clock
    }
  }
  return stepping_ != nullptr;
}

void Devices::MarkReplay() {
  DeviceMarks& marks = *stepping_;
  marks.Mark(EventKind::kGraphReplayed, {}, marks.StreamFlags());
}

void Devices::StopPolling() {
  for (DeviceMarks* marks : by_index_) {
    if (marks != nullptr) marks->Stop();
  }
}

}  // namespace stepwatch
