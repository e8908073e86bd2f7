// Stands in for a backend's Work to see wait(), which bypasses the dispatcher. That shows when a
// rank is really blocked, and it is the only sign of the finish of Gloo's send and recv.
#pragma once

#include <c10/util/SmallVector.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <string_view>

#include "recorder/adapter_api.h"
#include "torch/device_marks.h"

namespace stepwatch {

using OpRefs = c10::SmallVector<OpRef, 4>;  // several for a coalesced batch

// kTimedOut if a backend's error message speaks of a timeout, else 0.
uint8_t FailureFlags(std::string_view message);

class WatchedWork final : public c10d::Work {
 public:
  // `marks` is null for work that runs on the host.
  WatchedWork(c10::intrusive_ptr<c10d::Work> inner, EventSink& sink, DeviceMarks* marks, OpRefs ops,
              bool is_async);

  static void* operator new(size_t size);
  static void operator delete(void* memory);

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override { inner_->blockCurrentStream(); }
  bool isCompleted() override { return inner_->isCompleted(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  void abort() override { inner_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return inner_->getFuture(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return inner_->getFutureResult();
  }
  float getDuration() const override { return inner_->getDuration(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
  // These two override virtuals that older versions of torch lack.
  bool hasFutureResult() const;                  // NOLINT(modernize-use-override)
  std::chrono::milliseconds getTimeout() const;  // NOLINT(modernize-use-override)

 private:
  void Note(EventKind kind);
  void Unregister();

  c10::intrusive_ptr<c10d::Work> inner_;
  EventSink& sink_;
  DeviceMarks* marks_;
  OpRefs ops_;
  bool is_async_;
  std::atomic<bool> waited_ = false;
};

}  // namespace stepwatch
