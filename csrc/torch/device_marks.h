// Learns how far one device has got, from pooled events that a thread of its own resolves.
// Nothing here synchronises with the device, and nothing throws into the training thread.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <optional>
#include <vector>

#include "recorder/adapter_api.h"
#include "torch/free_list.h"
#include "torch/loss_slots.h"

namespace stepwatch {

class DeviceMarks {
 public:
  // The device must have a context already. Never destroyed: its thread may be stuck in the driver.
  DeviceMarks(EventSink& sink, c10::Device device);

  c10::Device device() const { return device_; }

  // kCaptured or kSideStream, for the current stream.
  uint8_t StreamFlags() const;
  // Follows `op` up with `kind` once the device gets to this point of the current stream.
  void Mark(EventKind kind, OpRef op, uint8_t stream_flags);
  void MarkStep(uint32_t id, int64_t next_number);

  bool TimesCurrentStream() const;
  // Whether that stream runs the steps, and may be waiting for a collective on another.
  bool TimesWaitsOf(c10::StreamId stream) const;
  // Where one of those two holds. Ranks differ in how many of these marks they make, so they have
  // no say in which steps are timed.
  void MarkOnStepStream(EventKind kind, uint32_t id);

  // False if the loss cannot be taken now.
  bool MarkLoss(const at::Tensor& loss, int64_t step);

  // Waits a moment for the last pass.
  void Stop();

 private:
  struct Marker {
    explicit Marker(c10::DeviceType type);
    const c10::Event& event() const { return is_timed ? timed : untimed; }

    Marker* next = nullptr;
    c10::Event timed;  // each is created when it is first recorded
    c10::Event untimed;
    bool is_timed = false;
    EventKind kind{};
    OpRef op;
    uint8_t flags = 0;
    LossSlots::Slot* loss = nullptr;  // of kLoss
    c10::StreamId stream = 0;
    int64_t recorded_ns = 0;
    int64_t pending_ns = 0;  // when it was last seen not to have happened
  };

  c10::Stream CurrentStream() const;
  c10::Stream StepStream() const { return c10::Stream(c10::Stream::UNSAFE, device_, step_stream_); }
  bool TimesStep() const { return has_step_stream_ && step_is_sampled_; }
  // These record on the current stream, unless another is given. The first is null if it cannot.
  Marker* TryRecord(bool timed, std::optional<c10::Stream> on = std::nullopt);
  void Record(EventKind kind, OpRef op, uint8_t flags, bool timed,
              std::optional<c10::Stream> on = std::nullopt);
  void PollUntilStopped();
  void ResolvePending();
  bool Resolve(Marker& marker);
  void Deliver(LossSlots::Slot* loss);
  int64_t DeviceTimeOf(Marker& marker);

  EventSink& sink_;
  const c10::Device device_;
  FreeList<Marker> free_;
  FreeList<Marker> submitted_;
  LossSlots losses_;
  std::atomic<int> allocated_ = 0;
  std::atomic<c10::StreamId> step_stream_ = 0;
  std::atomic<bool> has_step_stream_ = false;
  std::atomic<int> marks_in_step_ = 0;
  std::atomic<bool> step_is_sampled_ = true;
  std::atomic<bool> side_work_in_step_ = false;
  std::atomic<bool> side_work_in_step_before_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> stopped_ = false;

  // The poller's own.
  std::vector<Marker*> pending_;
  Marker* anchor_ = nullptr;
  int64_t anchor_ns_ = 0;
};

}  // namespace stepwatch
