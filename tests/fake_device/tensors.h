// Just enough for torch.empty(): tensors have a shape and a type, and nothing touches their data.
#ifndef TESTS_FAKE_DEVICE_TENSORS_H_
#define TESTS_FAKE_DEVICE_TENSORS_H_

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

#include <cstdlib>
#include <optional>

#include "guard.h"

namespace fake_device {

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::malloc(bytes);
    return {data, data, &std::free, kDevice};
  }

  void copy_data(void*, const void*, size_t) const override {}
};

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
