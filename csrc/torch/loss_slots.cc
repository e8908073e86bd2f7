#include "torch/loss_slots.h"

#include <ATen/Context.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace stepwatch {

bool IsPlainLoss(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers =
      c10::python_ks | c10::functorch_transforms_ks |
      c10::DispatchKeySet({c10::DispatchKey::Functionalize, c10::DispatchKey::Negative,
                           c10::DispatchKey::ZeroTensor});
  if (tensor.key_set().has_any(kWrappers) || tensor.layout() != c10::kStrided) return false;
  const c10::ScalarType type = tensor.scalar_type();
  const bool is_floating =
      type == c10::kFloat || type == c10::kDouble || type == c10::kHalf || type == c10::kBFloat16;
  return is_floating && tensor.numel() == 1 && tensor.has_storage() &&
         tensor.storage().nbytes() > 0;
}

LossSlots::Slot* LossSlots::CopyIn(const at::Tensor& loss) {
  std::call_once(allocated_, [&] {
    pinned_ = c10::Storage(c10::Storage::use_byte_size_t(), kSlots * kSlotBytes,
                           at::globalContext().getPinnedMemoryAllocator(loss.device().type()));
    for (Slot& slot : slots_) free_.Push(&slot);
  });
  Slot* slot = free_.TryPop();
  if (slot == nullptr) return nullptr;
  slot->type = loss.scalar_type();

  // Below autograd, so that no graph is kept, and out of sight of modes and tracers.
  const c10::impl::ForceDispatchKeyGuard plainly(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set);
  const auto target = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(pinned_), c10::DispatchKeySet(c10::DispatchKey::CPU), loss.dtype());
  target.unsafeGetTensorImpl()->set_sizes_contiguous(loss.sizes());
  target.unsafeGetTensorImpl()->set_storage_offset(
      static_cast<int64_t>(OffsetOf(slot) / loss.itemsize()));
  target.copy_(loss, /*non_blocking=*/true);
  return slot;
}

double LossSlots::Take(Slot* slot) {
  const void* bytes = static_cast<const char*>(pinned_.data()) + OffsetOf(slot);
  double value = 0;
  switch (slot->type) {
    case c10::kHalf:
      value = *static_cast<const c10::Half*>(bytes);
      break;
    case c10::kBFloat16:
      value = *static_cast<const c10::BFloat16*>(bytes);
      break;
    case c10::kFloat:
      value = *static_cast<const float*>(bytes);
      break;
    default:
      value = *static_cast<const double*>(bytes);
  }
  free_.Push(slot);
  return value;
}

}  // namespace stepwatch
