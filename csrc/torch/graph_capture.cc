#include "torch/graph_capture.h"

#include <dlfcn.h>

namespace stepwatch {
namespace {

// Values from cuda.h.
constexpr int kCaptureModeRelaxed = 2;
constexpr int kErrorStreamCaptureImplicit = 906;

// Null unless torch has loaded the driver.
template <class Function>
Function* DriverFunction(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(driver, name));
}

template <class Stream>
bool AskWhetherCapturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {  // torch 2.11
    if (!stream.device().is_cuda()) return false;
    static auto* const is_capturing = DriverFunction<int(void*, int*)>("cuStreamIsCapturing");
    int status = 0;
    return is_capturing != nullptr &&
           (is_capturing(stream.native_handle(), &status) == kErrorStreamCaptureImplicit ||
            status != 0);
  }
}

}  // namespace

bool IsCapturing(const c10::Stream& stream) { return AskWhetherCapturing(stream); }

void LetThisThreadQueryDuringCapture(c10::Device device) {
  if (!device.is_cuda()) return;
  int mode = kCaptureModeRelaxed;
  if (auto* exchange = DriverFunction<int(int*)>("cuThreadExchangeStreamCaptureMode")) {
    exchange(&mode);
  }
}

}  // namespace stepwatch
