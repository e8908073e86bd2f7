#include "checkpoint/gpu.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "checkpoint/manifest.h"

namespace stepwatch::checkpoint {
namespace {

// Values from cuda.h.
constexpr int kErrorNotReady = 600;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kRegisterPortable = 1;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventWithoutTiming = 2;

}  // namespace

template <class... Arguments>
struct Function {
  Function(const Gpu::FindSymbol& find, const char* name)
      : call(reinterpret_cast<int (*)(Arguments...)>(find(name))) {
    if (call == nullptr) throw Error(std::string("the CUDA driver has no ") + name);
  }
  int operator()(Arguments... arguments) const { return call(arguments...); }
  int (*call)(Arguments...);
};

struct Gpu::Driver {
  FindSymbol find;
  Function<int, const char**> describe_error{find, "cuGetErrorString"};
  Function<int*, int> get_device{find, "cuDeviceGet"};
  Function<void**, int> retain_context{find, "cuDevicePrimaryCtxRetain"};
  Function<void*> push_context{find, "cuCtxPushCurrent_v2"};
  Function<void**> pop_context{find, "cuCtxPopCurrent_v2"};
  Function<int*> exchange_capture_mode{find, "cuThreadExchangeStreamCaptureMode"};
  Function<void*, size_t, unsigned> pin{find, "cuMemHostRegister_v2"};
  Function<void*> unpin{find, "cuMemHostUnregister"};
  Function<void*, const void*, size_t, Stream> copy_to_host{find, "cuMemcpyDtoHAsync_v2"};
  Function<Stream*, unsigned> create_stream{find, "cuStreamCreate"};
  Function<Stream, void*, unsigned> wait_for_event{find, "cuStreamWaitEvent"};
  Function<void**, unsigned> create_event{find, "cuEventCreate"};
  Function<void*> destroy_event{find, "cuEventDestroy_v2"};
  Function<void*, Stream> record_event{find, "cuEventRecord"};
  Function<void*> query_event{find, "cuEventQuery"};
  Function<float*, void*, void*> elapsed_ms{find, "cuEventElapsedTime"};
};

Gpu& Gpu::Get(int index) {
  static std::mutex mutex;
  static auto& by_index = *new std::map<int, Gpu>;
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw Error("libcuda.so.1 cannot be loaded");
  const std::lock_guard lock(mutex);
  const FindSymbol find = [](const char* name) { return dlsym(library, name); };
  return by_index.try_emplace(index, find, index).first->second;
}

Gpu::Gpu(const FindSymbol& find, int index) : driver_(new Driver{find}) {
  int device = 0;
  Check(driver_->get_device(&device, index));
  Check(driver_->retain_context(&context_, device));
  const Scope scope(*this);
  Check(driver_->create_stream(&side_stream_, kStreamNonBlocking));
}

Gpu::~Gpu() = default;

// In the default mode, our calls would break a graph capture on another thread.
Gpu::Scope::Scope(const Gpu& gpu) : gpu_(gpu), capture_mode_(kCaptureModeRelaxed) {
  gpu_.driver_->push_context(gpu_.context_);
  gpu_.driver_->exchange_capture_mode(&capture_mode_);
}

Gpu::Scope::~Scope() {
  void* context = nullptr;
  gpu_.driver_->exchange_capture_mode(&capture_mode_);
  gpu_.driver_->pop_context(&context);
}

void Gpu::Check(int result) const {
  if (result == 0) return;
  const char* text = nullptr;
  driver_->describe_error(result, &text);
  throw Error("CUDA error " + std::to_string(result) + ": " + (text != nullptr ? text : "unknown"));
}

bool Gpu::Pin(void* memory, size_t bytes) const {
  const Scope scope(*this);
  return driver_->pin(memory, bytes, kRegisterPortable) == 0;
}

void Gpu::Unpin(void* memory) const {
  const Scope scope(*this);
  driver_->unpin(memory);
}

void Gpu::CopyToHost(void* to, const void* from, size_t bytes, Stream stream) const {
  Check(driver_->copy_to_host(to, from, bytes, stream));
}

void Gpu::Order(Stream leader, Stream follower) const {
  Check(driver_->wait_for_event(follower, Record(leader).get(), 0));
}

Gpu::Event Gpu::Record(Stream stream, bool timed) const {
  void* created = nullptr;
  Check(driver_->create_event(&created, timed ? 0 : kEventWithoutTiming));
  Event event(created, [this](void* spent) {
    const Scope scope(*this);
    driver_->destroy_event(spent);
  });
  Check(driver_->record_event(created, stream));
  return event;
}

bool Gpu::HasHappened(const Event& event) const {
  const int result = driver_->query_event(event.get());
  if (result != kErrorNotReady) Check(result);
  return result == 0;
}

double Gpu::SecondsBetween(const Event& first, const Event& second) const {
  float milliseconds = 0;
  Check(driver_->elapsed_ms(&milliseconds, first.get(), second.get()));
  return milliseconds / 1e3;
}

}  // namespace stepwatch::checkpoint
