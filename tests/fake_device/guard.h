// The device as c10::Event, c10::Stream and VirtualGuardImpl see it.
#ifndef TESTS_FAKE_DEVICE_GUARD_H_
#define TESTS_FAKE_DEVICE_GUARD_H_

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

#include "stream.h"

namespace fake_device {

// Each process sees one device, as with one GPU in CUDA_VISIBLE_DEVICES.
inline const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

// Only Guard counts, and the backend and the controls bypass it, so these show the caller's use.
struct Counters {
  std::atomic<int64_t> events_created, events_recorded, timed_events_recorded;
  std::atomic<int64_t> host_synchronizations, capture_violations;
};
inline Counters counters;

class Event {
 public:
  explicit Event(bool timed) : timed_(timed) {}

  bool timed() const { return timed_; }

  Marker marker() const {
    std::lock_guard lock(mutex_);
    return marker_;
  }

  void set_marker(Marker marker) {
    std::lock_guard lock(mutex_);
    marker_ = std::move(marker);
  }

 private:
  const bool timed_;
  mutable std::mutex mutex_;
  Marker marker_;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.type() == type() && device.index() <= 0, "no such device: ", device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }

  c10::Stream getStream(c10::Device) const override { return Handle(current_stream_id); }
  c10::Stream getDefaultStream(c10::Device) const override { return Handle(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return Handle(streams.Add()); }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return Handle(std::exchange(current_stream_id, stream.id()));
  }

  // Not marked override: torch 2.11 has no such virtual.
  // NOLINTNEXTLINE(modernize-use-override)
  bool isStreamCapturing(const c10::Stream& stream) const {
    return streams[stream.id()].capturing();
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (*handle == nullptr) {
      // The bit is BACKEND_DEFAULT in older versions and TIMING in newer ones.
      *handle = new Event(/*timed=*/static_cast<int>(flag) & 1);
      ++counters.events_created;
    }
    Event& event = AsEvent(*handle);
    event.set_marker(streams[stream.id()].Mark());
    ++counters.events_recorded;
    if (event.timed()) ++counters.timed_events_recorded;
    if (event.marker().captured()) ++counters.capture_violations;
  }

  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(handle);
  }

  void block(void* handle, const c10::Stream& stream) const override {
    if (handle != nullptr) streams[stream.id()].WaitFor(AsEvent(handle).marker());
  }

  bool queryEvent(void* handle) const override {
    return handle == nullptr || AsEvent(handle).marker().Query();
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const Clock::time_point started = TimeOf(start);
    return std::chrono::duration<float, std::milli>(TimeOf(end) - started).count();
  }

  void synchronizeEvent(void* handle) const override {
    ++counters.host_synchronizations;
    if (handle != nullptr) AsEvent(handle).marker().Wait();
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    ++counters.host_synchronizations;
    streams[stream.id()].Mark().Wait();
  }

  void synchronizeDevice(c10::DeviceIndex) const override {
    ++counters.host_synchronizations;
    streams.SynchronizeAll();
  }

 private:
  static c10::Stream Handle(int64_t id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static Event& AsEvent(void* handle) { return *static_cast<Event*>(handle); }

  static Clock::time_point TimeOf(void* handle) {
    TORCH_CHECK(handle != nullptr && AsEvent(handle).timed(), "not a recorded timing event");
    const Marker marker = AsEvent(handle).marker();
    TORCH_CHECK(marker.Query(), "the event is not complete");
    return marker.Wait();
  }
};

}  // namespace fake_device

#endif  // TESTS_FAKE_DEVICE_GUARD_H_
