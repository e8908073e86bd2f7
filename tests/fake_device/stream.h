// Streams: queues of tasks, each run in order by a thread of its own.
#ifndef TESTS_FAKE_DEVICE_STREAM_H_
#define TESTS_FAKE_DEVICE_STREAM_H_

#include <c10/util/Exception.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace fake_device {

using Clock = std::chrono::steady_clock;

inline std::atomic<bool> queries_frozen = false;

// A position in a stream. One taken during capture is never reached, and asking about it throws.
class Marker {
 public:
  Marker() = default;
  explicit Marker(std::shared_future<Clock::time_point> reached) : reached_(std::move(reached)) {}

  bool captured() const { return !reached_.valid(); }

  bool Query() const {
    queries_frozen.wait(true);
    return reached().wait_for(Clock::duration::zero()) == std::future_status::ready;
  }

  // Blocks until the stream gets here, and returns when it did.
  Clock::time_point Wait() const { return reached().get(); }

 private:
  const std::shared_future<Clock::time_point>& reached() const {
    TORCH_CHECK(!captured(), "the event was last recorded on a capturing stream");
    return reached_;
  }

  std::shared_future<Clock::time_point> reached_;
};

class Stream {
 public:
  Stream() { std::thread(&Stream::Run, this).detach(); }
  ~Stream() = delete;  // Its thread may be stuck for good.

  bool capturing() const { return capturing_; }
  void set_capturing(bool capturing) { capturing_ = capturing; }

  void Enqueue(std::function<void()> task) {
    if (capturing()) return;
    std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    task_added_.notify_one();
  }

  Marker Mark() {
    if (capturing()) return {};
    auto reached = std::make_shared<std::promise<Clock::time_point>>();
    Marker marker(reached->get_future().share());
    Enqueue([reached] { reached->set_value(Clock::now()); });
    return marker;
  }

  void WaitFor(const Marker& marker) {
    if (!marker.captured()) Enqueue([marker] { marker.Wait(); });
  }

 private:
  void Run() {
    while (true) {
      std::unique_lock lock(mutex_);
      task_added_.wait(lock, [this] { return !tasks_.empty(); });
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::atomic<bool> capturing_ = false;
  std::mutex mutex_;
  std::condition_variable task_added_;
  std::deque<std::function<void()>> tasks_;
};

// Every stream of the process, by id. Stream 0 is the default stream.
class StreamTable {
 public:
  int64_t Add() {
    std::lock_guard lock(mutex_);
    streams_.push_back(new Stream);
    return streams_.size() - 1;
  }

  Stream& operator[](int64_t id) {
    std::lock_guard lock(mutex_);
    return *streams_.at(id);
  }

  void SynchronizeAll() {
    std::vector<Marker> ends;
    {
      std::lock_guard lock(mutex_);
      for (Stream* stream : streams_) ends.push_back(stream->Mark());
    }
    for (const Marker& end : ends) end.Wait();
  }

 private:
  std::mutex mutex_;
  std::vector<Stream*> streams_{new Stream};
};

inline StreamTable& streams = *new StreamTable;
inline thread_local int64_t current_stream_id = 0;

inline Stream& CurrentStream() { return streams[current_stream_id]; }

}  // namespace fake_device

#endif  // TESTS_FAKE_DEVICE_STREAM_H_
