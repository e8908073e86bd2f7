// The boundary between the torch-free core and the adapter, which is compiled later, perhaps by
// another compiler. Only plain types and virtual calls cross it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "record/event.h"

namespace stepwatch {

struct GroupCounters;

struct OpRef {
  uint32_t group = 0;
  uint32_t id = 0;
};

// What the core offers the adapter. Any thread may call it, with or without the GIL.
class EventSink {
 public:
  // False in a forked child.
  virtual bool active() const = 0;

  // The group that torch calls `name`. If its creation was not seen, it is declared now from
  // `ranks`, which torch leaves null for a group of all ranks.
  virtual GroupCounters* FindGroup(const char* name, const char* description, const int32_t* ranks,
                                   size_t size) = 0;

  // In a group such as "cpu:gloo,cuda:nccl", each backend orders its operations on its own.
  virtual GroupCounters* OnSecondBackend(GroupCounters* group, const char* backend) = 0;

  // Fills in the time, kind, group, sequence number and call site.
  virtual OpRef Enqueue(GroupCounters* group, Event event) = 0;
  // Gives the sequence number back.
  virtual void Reject(GroupCounters* group, const Event& event, OpRef op) = 0;
  virtual void FollowUp(EventKind kind, OpRef op, uint8_t flags, int64_t device_ns) = 0;
  virtual void GroupFailed(GroupCounters* group, uint8_t flags) = 0;

  // One of these for each loss that MarkLoss took.
  virtual void LossArrived(int64_t step, double value, int64_t given_ns) = 0;
  virtual void LossMissed() = 0;

  virtual void UseDevice(const char* name) = 0;
  virtual void PollerSeen() = 0;

 protected:
  ~EventSink() = default;
};

// What the adapter offers the core.
class Adapter {
 public:
  // Whether the steps of this process run on a device.
  virtual bool HasDevice() = 0;
  // These two follow up once the device has done all that is enqueued on the current stream.
  virtual void MarkStep(uint32_t id, int64_t number) = 0;
  virtual void MarkReplay() = 0;
  // Whether this step is timed on a device, and the current stream is its own and not capturing.
  virtual bool TimesCurrentStream() = 0;
  // Only where that holds. `id` is a host event's, or 0.
  virtual void MarkPoint(uint32_t id) = 0;
  // Around a stream's wait for another. The second is due only if the first returned true.
  virtual bool BeginStreamWait(int device_index, int64_t stream_id) = 0;
  virtual void EndStreamWait() = 0;
  // Takes the loss in a c10::TensorImpl of that device, or returns false.
  virtual bool MarkLoss(void* tensor, int64_t step) = 0;
  // From now on, asking which GPU has a context does not initialise CUDA.
  virtual void CudaInitialized() = 0;
  // Makes no more device calls, because the runtime is about to unload.
  virtual void StopPolling() = 0;

 protected:
  ~Adapter() = default;
};

using AttachFunction = Adapter* (*)(EventSink*);
inline constexpr char kAttachSymbol[] = "stepwatch_attach";

}  // namespace stepwatch
