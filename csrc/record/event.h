// The fixed-size event that a rank appends to its ring. Part of the record format: append
// enumerators, never renumber them. The torch adapter compiles this header too.
#pragma once

#include <cmath>
#include <cstdint>
#include <ctime>

namespace stepwatch {

// Variants of one operation (list, flat, coalesced) share a value, because they may pair up.
enum class Op : uint8_t {
  kOther,
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kBarrier,
  kSend,
  kRecv,
  kJoin,  // init_process_group or new_group: operation 0 of its group
};

constexpr bool IsPointToPoint(Op op) { return op == Op::kSend || op == Op::kRecv; }

enum class EventKind : uint8_t {
  kStepBegan,
  kStepEnded,       // value: the step's number
  kStepReached,     // the device got to the end of step `seq`
  kStepRenumbered,  // value: the number of the step in progress
  kPhaseBegan,      // group: label; tag: PhaseKind; value: timeout or 0
  kPhaseEnded,      // group: label
  kGcPause,         // value: duration
  kEnqueued,        // value: bytes
  kReached,
  kFinished,
  kFailed,    // the backend reported an error
  kRejected,  // torch refused the arguments, so the operation never took place
  kWaitBegan,
  kWaitEnded,
  kGraphReplayed,
  kLeft,             // destroy_process_group, or the end of the script
  kSignal,           // value: signal number; tag: 1 if the parent process sent it
  kGroupFailed,      // the backend of `group` reports an error, and not of which operation
  kGcBegan,          // only where the device is marked; kGcPause then holds this id in `seq`
  kPointReached,     // the step's stream got to where the host was at event `seq`, or 0 for none
  kStreamWaitBegan,  // the step's stream waits for another stream
  kStreamWaitEnded,
  kLoss,  // see losses.h
};

enum class PhaseKind : int32_t { kUser, kData, kCheckpoint, kLoad };

enum EventFlag : uint8_t {
  kOnDevice = 1,        // the device's progress follows in later events
  kAsync = 2,           // the caller may go on before the operation finishes
  kSideStream = 4,      // not on the stream that runs the step
  kCaptured = 8,        // recorded into a graph: it has no sequence number and runs unseen
  kUntracked = 16,      // its progress on the device is unknown
  kFinishIsBound = 32,  // the finish was seen late, so its time is an upper bound
  kTimedOut = 64,
  kBackground = 128,  // from a thread that does not run the steps, such as a checkpoint's
};

inline constexpr int32_t kNoPeer = -1;
// In a collective's tag: the call stands for several.
inline constexpr int32_t kCoalescedTag = 2;

// Events that follow up an operation or a step hold its id in `seq`, and the device's time in
// `value` (0 where it was not sampled). An id is the low half of the first event's ring index.
struct Event {
  int64_t time_ns = 0;
  int64_t value = 0;
  uint32_t seq = 0;
  uint32_t site = 0;  // 0: no Python frames
  uint32_t group = 0;
  int32_t peer = kNoPeer;  // peer or root, as a rank within the group
  int32_t tag = 0;         // the message's tag; for a collective, a hash of its buffer's address
  EventKind kind{};
  Op op{};
  uint8_t dtype = 0;  // c10::ScalarType
  uint8_t flags = 0;
};
static_assert(sizeof(Event) == 40);

inline constexpr int64_t kMillisecond = 1'000'000;
inline constexpr int64_t kSecond = 1000 * kMillisecond;

inline int64_t Nanoseconds(double seconds) { return std::llround(seconds * kSecond); }
inline double Seconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) / kSecond; }

// All times in a record are this clock's, so they compare only within one host.
inline int64_t MonotonicNs() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}

// SplitMix64's finaliser. Every rank must get the same hash, which rules out absl::Hash.
constexpr uint64_t Mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

}  // namespace stepwatch
