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

// Unlike HasDevice this takes no lock, since a garbage collection may call it from anywhere.
bool Devices::TimesCurrentStream() {
  const DeviceMarks* marks = stepping_;
  return marks != nullptr && marks->TimesCurrentStream();
}

void Devices::MarkPoint(uint32_t id) {
  stepping_.load()->MarkOnStepStream(EventKind::kPointReached, id);
}

bool Devices::BeginStreamWait(int device_index, int64_t stream_id) {
  DeviceMarks* marks = stepping_;
  if (marks == nullptr || marks->device().index() != device_index ||
      !marks->TimesWaitsOf(stream_id)) {
    return false;
  }
  marks->MarkOnStepStream(EventKind::kStreamWaitBegan, 0);
  return true;
}

void Devices::EndStreamWait() {
  stepping_.load()->MarkOnStepStream(EventKind::kStreamWaitEnded, 0);
}

bool Devices::MarkLoss(void* tensor, int64_t step) {
  const at::Tensor loss(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
      static_cast<c10::TensorImpl*>(tensor)));
  return IsPlainLoss(loss) && loss.device().type() == stepping_.load()->device().type() &&
         For(loss.device()).MarkLoss(loss, step);
}

void Devices::StopPolling() {
  for (DeviceMarks* marks : by_index_) {
    if (marks != nullptr) marks->Stop();
  }
}

}  // namespace stepwatch
