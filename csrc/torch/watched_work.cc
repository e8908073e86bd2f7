#include "torch/watched_work.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/free_list.h"

namespace stepwatch {
namespace {

struct SpareMemory {
  SpareMemory* next;
};
FreeList<SpareMemory> spare_works;

}  // namespace

uint8_t FailureFlags(std::string_view message) {
  for (const std::string_view sign : {"imed out", "imeout", "failed to pass monitoredBarrier"}) {
    if (message.find(sign) != std::string_view::npos) return kTimedOut;
  }
  return 0;
}

WatchedWork::WatchedWork(c10::intrusive_ptr<c10d::Work> inner, EventSink& sink, DeviceMarks* marks,
                         OpRefs ops, bool is_async)
    : c10d::Work(-1, inner->retrieveOpType()),
      inner_(std::move(inner)),
      sink_(sink),
      marks_(marks),
      ops_(std::move(ops)),
      is_async_(is_async) {}

void* WatchedWork::operator new(size_t size) {
  void* memory = spare_works.TryPop();
  return memory != nullptr ? memory : ::operator new(size);
}

void WatchedWork::operator delete(void* memory) { spare_works.Push(new (memory) SpareMemory); }

bool WatchedWork::wait(std::chrono::milliseconds timeout) {
  const bool is_first = !waited_.exchange(true) && sink_.active();
  if (is_first && is_async_) Note(EventKind::kWaitBegan);
  bool result = false;
  try {
    result = inner_->wait(timeout);
  } catch (const std::exception& error) {
    for (const OpRef op : ops_) {
      sink_.FollowUp(EventKind::kFailed, op, FailureFlags(error.what()), 0);
    }
    throw;
  }
  if (is_first) Note(EventKind::kWaitEnded);
  Unregister();
  return result;
}

void WatchedWork::synchronize() {
  inner_->synchronize();
  Unregister();
}

bool WatchedWork::hasFutureResult() const {
  return [](const auto& work) {
    if constexpr (requires { work.hasFutureResult(); }) return work.hasFutureResult();
    return false;
  }(*inner_);
}

std::chrono::milliseconds WatchedWork::getTimeout() const {
  return [](const auto& work) {
    if constexpr (requires { work.getTimeout(); }) return work.getTimeout();
    return kNoTimeout;
  }(*inner_);
}

// On a device, wait() makes the current stream wait, so that is where the marks go.
void WatchedWork::Note(EventKind kind) {
  const uint8_t flags = marks_ != nullptr ? marks_->StreamFlags() : 0;
  for (const OpRef op : ops_) {
    marks_ != nullptr ? marks_->Mark(kind, op, flags) : sink_.FollowUp(kind, op, 0, 0);
  }
}

// torch has registered this wrapper, while the backend's wait() unregisters only its own Work.
void WatchedWork::Unregister() {
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
  }
}

}  // namespace stepwatch
