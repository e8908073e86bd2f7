// Just enough for torch.empty(), and for copy_() between contiguous tensors of one type.
#ifndef TESTS_FAKE_DEVICE_TENSORS_H_
#define TESTS_FAKE_DEVICE_TENSORS_H_

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>

#include "guard.h"

namespace fake_device {

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::malloc(bytes);
    return {data, data, &std::free, kDevice};
  }

  void copy_data(void*, const void*, size_t) const override {}
};

struct PinnedAllocator final : c10::Allocator {
  static void Free(void* data) { std::free(data); }
  static bool Owns(const at::Tensor& tensor) {
    return tensor.storage().data_ptr().get_deleter() == &Free;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::calloc(bytes, 1);
    return {data, data, &Free, c10::kCPU};
  }

  void copy_data(void*, const void*, size_t) const override {}
};
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

// As with CUDA, the host waits for a copy from the device unless it goes to pinned memory.
inline at::Tensor Copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  TORCH_CHECK(from.dtype() == to.dtype() && from.sizes() == to.sizes() && from.is_contiguous() &&
                  to.is_contiguous(),
              "this copy would need a temporary on the device");
  Stream& stream = CurrentStream();
  if (stream.capturing()) ++counters.capture_violations;
  const auto* source = static_cast<const char*>(from.const_data_ptr());
  // The storages stand in for an allocator that reuses memory in stream order.
  stream.Enqueue([source, target = to.mutable_data_ptr(), bytes = from.nbytes(),
                  staged = from.is_cpu() ? std::string(source, from.nbytes()) : "",
                  alive = std::pair(from.storage(), to.storage())] {
    std::memcpy(target, staged.empty() ? source : staged.data(), bytes);
  });
  if (!non_blocking || (to.is_cpu() && !PinnedAllocator::Owns(to))) {
    ++counters.host_synchronizations;
    stream.Mark().Wait();
  }
  return to;
}

inline at::Tensor Empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                        std::optional<c10::Layout>, std::optional<c10::Device> device,
                        std::optional<bool> /*pin_memory*/,
                        std::optional<c10::MemoryFormat> format) {
  static auto* allocator = new Allocator;
  Guard().setDevice(device.value_or(kDevice));
  return at::detail::empty_generic(size, allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

}  // namespace fake_device

#endif  // TESTS_FAKE_DEVICE_TENSORS_H_
