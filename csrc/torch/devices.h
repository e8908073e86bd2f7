// The devices that this process uses, and which of them runs its steps.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <atomic>
#include <mutex>

#include "recorder/adapter_api.h"
#include "torch/device_marks.h"

namespace stepwatch {

class Devices final : public Adapter {
 public:
  explicit Devices(EventSink& sink) : sink_(sink) {}

  // `device` holds a tensor, so it has a context.
  DeviceMarks& For(c10::Device device);
  void RunsSteps(DeviceMarks& marks);

  bool HasDevice() override;
  void MarkStep(uint32_t id, int64_t number) override { stepping_.load()->MarkStep(id, number); }
  void MarkReplay() override;
  bool TimesCurrentStream() override;
  void MarkPoint(uint32_t id) override;
  bool BeginStreamWait(int device_index, int64_t stream_id) override;
  void EndStreamWait() override;
  bool MarkLoss(void* tensor, int64_t step) override;
  void CudaInitialized() override { cuda_initialized_ = true; }
  void StopPolling() override;

 private:
  EventSink& sink_;
  std::mutex creation_mutex_;
  std::array<std::atomic<DeviceMarks*>, 256> by_index_{};
  std::atomic<DeviceMarks*> stepping_ = nullptr;
  std::atomic<bool> chosen_by_collective_ = false;
  std::atomic<bool> cuda_initialized_ = false;
};

}  // namespace stepwatch
