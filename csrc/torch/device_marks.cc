#include "torch/device_marks.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <thread>

#include "torch/graph_capture.h"
#include "torch/group_errors.h"

namespace stepwatch {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(20);
constexpr int kMostMarkers = 16384;
// Timed events cost the device more than plain ones, so busy steps are timed one in four.
constexpr int kMostMarksAlwaysTimed = 64;
constexpr uint64_t kSampleOneStepIn = 4;
// Elapsed time is a float of milliseconds, so it coarsens as the anchor ages.
constexpr int64_t kAnchorLifeNs = kSecond;
// Backends are left alone while the device keeps up.
constexpr int64_t kSuspiciousWaitNs = kSecond / 2;
// BACKEND_DEFAULT in torch 2.11, TIMING later.
constexpr auto kTimingFlag = static_cast<c10::EventFlag>(1);

}  // namespace

DeviceMarks::Marker::Marker(c10::DeviceType type) : timed(type, kTimingFlag), untimed(type) {}

DeviceMarks::DeviceMarks(EventSink& sink, c10::Device device) : sink_(sink), device_(device) {
  sink_.PollerSeen();
  std::thread([this] { PollUntilStopped(); }).detach();
}

c10::Stream DeviceMarks::CurrentStream() const {
  return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
}

uint8_t DeviceMarks::StreamFlags() const {
  try {
    const c10::Stream stream = CurrentStream();
    if (IsCapturing(stream)) return kCaptured;
    return has_step_stream_ && stream.id() != step_stream_ ? kSideStream : 0;
  } catch (const std::exception&) {
    return kCaptured;  // a broken device: the job's own next call will say so
  }
}

void DeviceMarks::Mark(EventKind kind, OpRef op, uint8_t stream_flags) {
  if ((stream_flags & kCaptured) != 0) return;
  marks_in_step_.fetch_add(1, std::memory_order_relaxed);
  if ((stream_flags & kSideStream) != 0) side_work_in_step_.store(true, std::memory_order_relaxed);
  Record(kind, op, stream_flags, step_is_sampled_.load(std::memory_order_relaxed));
}

void DeviceMarks::MarkStep(uint32_t id, int64_t next_number) {
  // By number, so that all ranks sample the same steps.
  step_is_sampled_ = marks_in_step_.exchange(0) <= kMostMarksAlwaysTimed ||
                     Mix(next_number) % kSampleOneStepIn == 0;
  side_work_in_step_before_ = side_work_in_step_.exchange(false);
  if (StreamFlags() == kCaptured) {
    sink_.FollowUp(EventKind::kStepReached, {.id = id}, kCaptured, 0);
  } else {
    Record(EventKind::kStepReached, {.id = id}, 0, true);
  }
}

bool DeviceMarks::TimesCurrentStream() const { return TimesStep() && StreamFlags() == 0; }

bool DeviceMarks::TimesWaitsOf(c10::StreamId stream) const {
  if (!TimesStep() || stream != step_stream_) return false;
  if (!side_work_in_step_ && !side_work_in_step_before_) return false;
  try {
    // The wait itself may draw the stream into a capture that began on the current one.
    return StreamFlags() != kCaptured && !IsCapturing(StepStream());
  } catch (const std::exception&) {
    return false;
  }
}

void DeviceMarks::MarkOnStepStream(EventKind kind, uint32_t id) {
  Record(kind, {.id = id}, 0, true, StepStream());
}

bool DeviceMarks::MarkLoss(const at::Tensor& loss, int64_t step) {
  if (stopping_ || StreamFlags() == kCaptured) return false;
  const int64_t given_ns = MonotonicNs();
  LossSlots::Slot* slot = nullptr;
  try {
    slot = losses_.CopyIn(loss);
  } catch (const std::exception&) {
    return false;  // a broken device: the job's own next call will say so
  }
  // Without a marker the slot is never reused, since nothing tells when its copy is done.
  Marker* marker = slot != nullptr ? TryRecord(false) : nullptr;
  if (marker == nullptr) return false;
  slot->step = step;
  slot->given_ns = given_ns;
  marker->kind = EventKind::kLoss;
  marker->loss = slot;
  submitted_.Push(marker);
  return true;
}

DeviceMarks::Marker* DeviceMarks::TryRecord(bool timed, std::optional<c10::Stream> on) {
  Marker* marker = stopping_ ? nullptr : free_.TryPop();
  if (marker == nullptr && !stopping_ && allocated_ < kMostMarkers) {
    ++allocated_;
    marker = new Marker(device_.type());
  }
  if (marker == nullptr) return nullptr;
  try {
    const c10::Stream stream = on ? *on : CurrentStream();
    marker->recorded_ns = MonotonicNs();
    (timed ? marker->timed : marker->untimed).record(stream);
    marker->stream = stream.id();
  } catch (const std::exception&) {
    free_.Push(marker);
    return nullptr;
  }
  marker->is_timed = timed;
  return marker;
}

void DeviceMarks::Record(EventKind kind, OpRef op, uint8_t flags, bool timed,
                         std::optional<c10::Stream> on) {
  Marker* marker = TryRecord(timed, on);
  if (marker == nullptr) return sink_.FollowUp(kind, op, kUntracked, 0);
  if (kind == EventKind::kStepReached) {
    step_stream_ = marker->stream;
    has_step_stream_ = true;
  }
  marker->kind = kind;
  marker->op = op;
  marker->flags = flags;
  submitted_.Push(marker);
}

void DeviceMarks::Stop() {
  stopping_ = true;
  for (int waits = 0; waits < 200 && !stopped_; ++waits) {
    std::this_thread::sleep_for(kPollInterval / 4);
  }
}

void DeviceMarks::PollUntilStopped() {
  pthread_setname_np(pthread_self(), "stepwatch-poll");
  try {
    // First, or the calls below would create a context on device 0.
    c10::impl::VirtualGuardImpl(device_.type()).setDevice(device_);
    LetThisThreadQueryDuringCapture(device_);
    for (bool last_pass = false; !last_pass;) {
      std::this_thread::sleep_for(kPollInterval);
      last_pass = stopping_;
      // First, so that an aborted kernel's failure comes before its apparent finish.
      if (!pending_.empty() && MonotonicNs() - pending_.front()->recorded_ns > kSuspiciousWaitNs) {
        ReportGroupErrors(sink_);
      }
      ResolvePending();
      sink_.PollerSeen();
    }
  } catch (const std::exception&) {
    stopping_ = true;  // the monitor sees a stale poller, and treats the device as unknown
  }
  stopped_ = true;
}

void DeviceMarks::ResolvePending() {
  const auto already_pending = static_cast<ptrdiff_t>(pending_.size());
  for (Marker* marker = submitted_.TakeAll(); marker != nullptr; marker = marker->next) {
    pending_.push_back(marker);
  }
  std::reverse(pending_.begin() + already_pending, pending_.end());

  std::vector<c10::StreamId> blocked;  // a stream runs in order, so one query for each is enough
  std::erase_if(pending_, [&](Marker* marker) {
    if (std::ranges::count(blocked, marker->stream) > 0) return false;
    if (!Resolve(*marker)) {
      blocked.push_back(marker->stream);
      return false;
    }
    if (marker != anchor_) free_.Push(marker);
    return true;
  });
}

bool DeviceMarks::Resolve(Marker& marker) {
  const bool is_loss = marker.kind == EventKind::kLoss;
  try {
    if (const int64_t now_ns = MonotonicNs(); !marker.event().query()) {
      marker.pending_ns = now_ns;
      return false;
    }
    is_loss ? Deliver(marker.loss)
            : sink_.FollowUp(marker.kind, marker.op, marker.flags,
                             marker.is_timed ? DeviceTimeOf(marker) : 0);
  } catch (const std::exception&) {
    is_loss ? sink_.LossMissed() : sink_.FollowUp(marker.kind, marker.op, kUntracked, 0);
  }
  return true;
}

void DeviceMarks::Deliver(LossSlots::Slot* loss) {
  const LossSlots::Slot facts = *loss;  // another thread may reuse the slot once it is taken
  sink_.LossArrived(facts.step, losses_.Take(loss), facts.given_ns);
}

// On the host's scale. An event happens after we last saw it pending, and before we see it done;
// keeping within those bounds corrects the first guess of the offset, and later the drift.
int64_t DeviceMarks::DeviceTimeOf(Marker& marker) {
  int64_t estimate_ns = marker.recorded_ns;
  if (anchor_ != nullptr) {
    estimate_ns =
        anchor_ns_ + std::llround(anchor_->timed.elapsedTime(marker.timed) * kMillisecond);
  }
  const int64_t time_ns =
      std::clamp(estimate_ns, std::max(marker.recorded_ns, marker.pending_ns), MonotonicNs());
  if (anchor_ == nullptr || time_ns != estimate_ns || time_ns - anchor_ns_ > kAnchorLifeNs) {
    if (anchor_ != nullptr) free_.Push(anchor_);
    anchor_ = &marker;
    anchor_ns_ = time_ns;
  }
  return time_ns;
}

}  // namespace stepwatch
