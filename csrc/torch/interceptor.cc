#include "torch/interceptor.h"

#include "torch/known_groups.h"

namespace stepwatch {
namespace {

// Between start and end of coalescing nothing launches, and only the batch gets a real Work.
struct Batch {
  bool is_open = false;
  DeviceMarks* marks = nullptr;
  OpRefs ops;
};
thread_local Batch batch;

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

}  // namespace

WorkPointer Interceptor::Record(CallFacts call, c10::function_ref<WorkPointer()> run) {
  Event& event = call.event;
  const KnownGroup known = LookUpGroup(*event_sink, *call.group, call.device.type());
  DeviceMarks* marks = known.runs_on_device ? &devices->For(call.device) : nullptr;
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

  WorkPointer work;
  try {
    work = run();
  } catch (const std::exception& error) {
    schema_.returns_work() && IsRefusal(error)
        ? event_sink->Reject(known.counters, event, op)
        : event_sink->FollowUp(EventKind::kFailed, op, FailureFlags(error.what()), 0);
    throw;
  }
  if ((stream_flags & kCaptured) != 0) return nullptr;
  return marks != nullptr ? AfterOnDevice(std::move(work), *marks, event, op)
                          : AfterOnHost(std::move(work), event, op);
}

WorkPointer Interceptor::AfterOnHost(WorkPointer work, const Event& event, OpRef op) {
  if (!work) {
    event_sink->FollowUp(EventKind::kFinished, op, 0, 0);
    return nullptr;
  }
  const bool is_async = (event.flags & kAsync) != 0;
  if (!IsPointToPoint(event.op)) {
    if (const auto future = futures_.Get(*work, &c10d::Work::getFuture)) {
      future->addCallback(
          [op](c10::ivalue::Future& done) {
            done.hasError() ? event_sink->FollowUp(EventKind::kFailed, op,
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

WorkPointer Interceptor::AfterOnDevice(WorkPointer work, DeviceMarks& marks, const Event& event,
                                       OpRef op) {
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

void BeginBatch() { batch = {.is_open = true}; }

WorkPointer EndBatch(WorkPointer work) {
  static FutureSource results;
  Batch ended = std::exchange(batch, {});
  if (ended.ops.empty()) return nullptr;
  if (work) {
    return FollowOnDevice(std::move(work), *ended.marks, std::move(ended.ops), true, results);
  }
  for (const OpRef op : ended.ops) {
    ended.marks->Mark(EventKind::kFinished, op, ended.marks->StreamFlags());
  }
  return nullptr;
}

}  // namespace stepwatch
