// Pinned memory that a device copies losses into, without the host waiting.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <mutex>

#include "torch/free_list.h"

namespace stepwatch {

class LossSlots {
 public:
  struct Slot {
    Slot* next = nullptr;
    c10::ScalarType type{};
    int64_t step = 0;
    int64_t given_ns = 0;
  };

  // Enqueues the copy on the current stream. Null if the host is too far ahead; throws as torch
  // does.
  Slot* CopyIn(const at::Tensor& loss);
  // Once that copy is done. Frees the slot.
  double Take(Slot* slot);

 private:
  static constexpr size_t kSlots = 4096;
  static constexpr size_t kSlotBytes = sizeof(double);

  size_t OffsetOf(const Slot* slot) const { return (slot - slots_.data()) * kSlotBytes; }

  std::once_flag allocated_;
  c10::Storage pinned_;
  std::array<Slot, kSlots> slots_;
  FreeList<Slot> free_;
};

// Whether it has one floating element in plain memory, which a copy moves with no temporary.
bool IsPlainLoss(const at::Tensor& tensor);

}  // namespace stepwatch
