// Records every c10d operation from a kernel on the BackendSelect dispatch key, which c10d leaves
// free and which is reached in inference mode, in backward passes and from compiled graphs.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <typeinfo>

#include "recorder/adapter_api.h"
#include "torch/devices.h"
#include "torch/known_groups.h"
#include "torch/op_schema.h"
#include "torch/watched_work.h"

namespace stepwatch {
namespace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

constexpr c10::DispatchKeySet kLaterKeys(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);

EventSink* event_sink = nullptr;
Devices* devices = nullptr;

// Between start and end of coalescing nothing launches, and only the batch gets a real Work.
struct Batch {
  bool is_open = false;
  DeviceMarks* marks = nullptr;
  OpRefs ops;
};
thread_local Batch batch;

template <class T>
c10::intrusive_ptr<T> Unbox(const c10::IValue& value) {
  if (!value.isObject()) return nullptr;
  return c10::static_intrusive_pointer_cast<T>(value.toObjectRef().getSlot(0).toCapsule());
}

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

// getFuture() is no use on a device: it is complete at once, or makes the stream wait. The result
// future comes from torch's watchdog, up to 100 ms late.
WorkPointer FollowOnDevice(WorkPointer work, DeviceMarks& marks, OpRefs ops, bool is_async,
                           FutureSource& futures) {
  if (const auto future = futures.Get(*work, &c10d::Work::getFutureResult)) {
    for (const OpRef op : ops) {
      future->addCallback(
          [op](c10::ivalue::Future& done) {
            const auto result = done.hasError() || !done.constValue().isInt()
                                    ? c10d::WorkResult::UNKNOWN
                                    : static_cast<c10d::WorkResult>(done.constValue().toInt());
            if (result == c10d::WorkResult::SUCCESS) {
              event_sink->FollowUp(EventKind::kFinished, op, kFinishIsBound, 0);
            } else if (result != c10d::WorkResult::UNKNOWN) {
              event_sink->FollowUp(EventKind::kFailed, op,
                                   result == c10d::WorkResult::TIMEOUT ? kTimedOut : 0, 0);
            }
          },
          /*uses_future=*/false);
    }
  }
  return c10::make_intrusive<WatchedWork>(std::move(work), *event_sink, &marks, std::move(ops),
                                          is_async);
}

// Errors that say that the arguments were wrong, and not that communication broke down.
bool IsRefusal(const std::exception& error) {
  return dynamic_cast<const std::invalid_argument*>(&error) != nullptr ||
         (dynamic_cast<const c10::Error*>(&error) != nullptr &&
          dynamic_cast<const c10::DistError*>(&error) == nullptr);
}

class Interceptor final : public c10::OperatorKernel {
 public:
  explicit Interceptor(OpSchema schema) : schema_(schema) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const c10::IValue* arguments =
        &*(stack->end() - static_cast<ptrdiff_t>(schema_.argument_count()));
    // Tracing with fake tensors gets here too, with the meta backend.
    const bool is_real = event_sink->active() && !keys.has_backend(c10::BackendComponent::MetaBit);
    const auto group = Unbox<c10d::ProcessGroup>(arguments[schema_.group_index()]);
    if (!is_real || !group) return handle.redispatchBoxed(keys & kLaterKeys, stack);

    auto [event, device] = schema_.Read(arguments);
    const KnownGroup known = LookUpGroup(*event_sink, *group, device.type());
    DeviceMarks* marks = known.runs_on_device ? &devices->For(device) : nullptr;
    const uint8_t stream_flags = marks != nullptr ? marks->StreamFlags() : 0;
    if (marks != nullptr) {
      // A barrier may run on a device that it merely guessed.
      if (event.op != Op::kBarrier) devices->RunsSteps(*marks);
      event.flags |= kOnDevice | stream_flags | (batch.is_open ? kAsync : 0);
    } else if (IsPointToPoint(event.op)) {
      event.flags |= kFinishIsBound;
    }
    const OpRef op = event_sink->Enqueue(known.counters, event);
    if (marks != nullptr) marks->Mark(EventKind::kReached, op, stream_flags);

    try {
      handle.redispatchBoxed(keys & kLaterKeys, stack);
    } catch (const std::exception& error) {
      schema_.returns_work() && IsRefusal(error)
          ? event_sink->Reject(known.counters, event, op)
          : event_sink->FollowUp(EventKind::kFailed, op, FailureFlags(error.what()), 0);
      throw;
    }
    if ((stream_flags & kCaptured) != 0) return;

    WorkPointer work = schema_.returns_work() ? Unbox<c10d::Work>(stack->back()) : nullptr;
    WorkPointer watched = marks != nullptr ? AfterOnDevice(std::move(work), *marks, event, op)
                                           : AfterOnHost(std::move(work), event, op);
    if (watched)
      stack->back().toObjectRef().setSlot(0, c10::IValue::make_capsule(std::move(watched)));
  }

 private:
  // Each returns the Work that the caller should get in place of the backend's, if any.
  WorkPointer AfterOnHost(WorkPointer work, const Event& event, OpRef op) {
    if (!work) {
      event_sink->FollowUp(EventKind::kFinished, op, 0, 0);
      return nullptr;
    }
    const bool is_async = (event.flags & kAsync) != 0;
    if (!IsPointToPoint(event.op)) {
      if (const auto future = futures_.Get(*work, &c10d::Work::getFuture)) {
        future->addCallback(
            [op](c10::ivalue::Future& done) {
              done.hasError()
                  ? event_sink->FollowUp(EventKind::kFailed, op,
                                         FailureFlags(done.tryRetrieveErrorMessage()), 0)
                  : event_sink->FollowUp(EventKind::kFinished, op, 0, 0);
            },
            /*uses_future=*/false);
        if (!is_async) return nullptr;
      } else {
        event_sink->FollowUp(EventKind::kReached, op, kFinishIsBound, 0);
      }
    }
    return c10::make_intrusive<WatchedWork>(std::move(work), *event_sink, nullptr, OpRefs{op},
                                            is_async);
  }

  WorkPointer AfterOnDevice(WorkPointer work, DeviceMarks& marks, const Event& event, OpRef op) {
    const bool is_async = (event.flags & kAsync) != 0;
    if (batch.is_open) {
      batch.marks = &marks;
      batch.ops.push_back(op);
    } else if (work) {
      return FollowOnDevice(std::move(work), marks, {op}, is_async, results_);
    } else if (IsPointToPoint(event.op)) {
      event_sink->FollowUp(EventKind::kFinished, op, kUntracked, 0);  // in a batch made from C++
    } else {
      marks.Mark(EventKind::kFinished, op, event.flags & kSideStream);  // it ran on this stream
    }
    return nullptr;
  }

  const OpSchema schema_;
  FutureSource futures_;
  FutureSource results_;
};

void BeginBatch(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* /*stack*/) {
  batch = {.is_open = true};
}

// Takes the batch's Work or None, and leaves what the caller should get.
void EndBatch(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* stack) {
  static FutureSource results;
  Batch ended = std::exchange(batch, {});
  if (ended.ops.empty()) return;
  if (WorkPointer work = Unbox<c10d::Work>(stack->back())) {
    stack->back() =
        FollowOnDevice(std::move(work), *ended.marks, std::move(ended.ops), true, results);
    return;
  }
  for (const OpRef op : ended.ops)
    ended.marks->Mark(EventKind::kFinished, op, ended.marks->StreamFlags());
}

// The libraries are leaked: destroying one would take its kernels from under running threads.
void RegisterKernels() {
  auto* c10d = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect,
                                  __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto handle =
        name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    if (const auto schema = handle ? OpSchema::Of(handle->schema()) : std::nullopt) {
      c10d->impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Interceptor>(*schema)));
    }
  }

  // Operators carry a Work from Python to here with no need to match torch's pybind11.
  auto* own =
      new torch::Library(torch::Library::DEF, "stepwatch", std::nullopt, __FILE__, __LINE__);
  const std::string work = "__torch__.torch.classes.c10d.Work?";
  own->def("begin_batch() -> ()", torch::CppFunction::makeFromBoxedFunction<&BeginBatch>());
  own->def(("end_batch(" + work + " work) -> " + work).c_str(),
           torch::CppFunction::makeFromBoxedFunction<&EndBatch>());
}

}  // namespace
}  // namespace stepwatch

extern "C" [[gnu::visibility("default")]] stepwatch::Adapter* stepwatch_attach(
    stepwatch::EventSink* sink) {
  stepwatch::event_sink = sink;
  stepwatch::devices = new stepwatch::Devices(*sink);
  stepwatch::RegisterKernels();
  return stepwatch::devices;
}
