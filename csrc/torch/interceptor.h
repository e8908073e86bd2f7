// Records one kind of c10d operation around the backend's own kernel, and follows it to its finish.
#pragma once

#include <c10/core/DispatchKeySet.h>

#include <atomic>
#include <typeinfo>

#include "recorder/adapter_api.h"
#include "torch/devices.h"
#include "torch/op_schema.h"
#include "torch/watched_work.h"

namespace stepwatch {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// Set once, before any kernel is registered.
inline EventSink* event_sink = nullptr;
inline Devices* devices = nullptr;

// Asking a Work for a future that it lacks throws, so each type is asked only once.
class FutureSource {
 public:
  template <class Getter>
  c10::intrusive_ptr<c10::ivalue::Future> Get(c10d::Work& work, Getter getter) {
    if (&typeid(work) == type_without_.load(std::memory_order_relaxed)) return nullptr;
    try {
      return (work.*getter)();
    } catch (const std::exception&) {
      type_without_ = &typeid(work);
      return nullptr;
    }
  }

 private:
  std::atomic<const std::type_info*> type_without_ = nullptr;
};

class Interceptor {
 public:
  explicit Interceptor(const OpSchema& schema) : schema_(schema) {}

  const OpSchema& schema() const { return schema_; }

  // Tracing with fake tensors reaches the kernels too, with the meta backend.
  static bool ShouldRecord(c10::DispatchKeySet keys) {
    return event_sink->active() && !keys.has_backend(c10::BackendComponent::MetaBit);
  }

  // `run` calls the backend and returns its Work. Returns the Work that the caller should get in
  // place of that one, if any.
  WorkPointer Record(CallFacts call, c10::function_ref<WorkPointer()> run);

 private:
  WorkPointer AfterOnHost(WorkPointer work, const Event& event, OpRef op);
  WorkPointer AfterOnDevice(WorkPointer work, DeviceMarks& marks, const Event& event, OpRef op);

  const OpSchema schema_;
  FutureSource futures_;
  FutureSource results_;
};

// Around coalescing. EndBatch takes the batch's Work, and returns as Interceptor::Record does.
void BeginBatch();
WorkPointer EndBatch(WorkPointer work);

}  // namespace stepwatch
