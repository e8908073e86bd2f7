// Notes: the variable-size facts about a rank, written by the rank itself or by its monitor.
// Part of the record format: append fields and alternatives, never reorder them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "record/codec.h"

namespace stepwatch {

inline constexpr int32_t kMaxWorldSize = 1 << 20;

struct Frame {
  std::string file;
  std::string function;
  int32_t line = 0;
  STEPWATCH_FIELDS(file, function, line)
};
using Stack = std::vector<Frame>;  // innermost frame first

struct Site {
  uint32_t id = 0;
  Stack stack;
  STEPWATCH_FIELDS(id, stack)
};

struct Label {
  uint32_t id = 0;
  std::string text;
  STEPWATCH_FIELDS(id, text)
};

// A group's global ranks, in group order. Strided runs keep it small in a large job.
struct Members {
  struct Run {
    int32_t first, count, stride;
  };
  std::vector<Run> runs;
  STEPWATCH_FIELDS(runs)

  static Members Of(std::span<const int32_t> ranks);
  int64_t size() const;
  int32_t At(int64_t group_rank) const;  // -1 if there is none
  std::vector<int32_t> List() const;
};

struct Group {
  uint32_t id = 0;          // within its rank
  uint64_t key = 0;         // equal on all members
  uint32_t generation = 0;  // counts init_process_group calls, since names restart with each
  bool is_default = false;
  std::string name;
  Members members;  // empty if unknown
  STEPWATCH_FIELDS(id, key, generation, is_default, name, members)
};

struct Role {
  std::string name;
  STEPWATCH_FIELDS(name)
};

struct DeviceInUse {
  std::string name;
  STEPWATCH_FIELDS(name)
};

struct Raised {
  int64_t time_ns = 0;
  std::string type;
  std::string message;
  Stack stack;
  bool uncaught = false;  // else it was only in flight while the script cleaned up
  STEPWATCH_FIELDS(time_ns, type, message, stack, uncaught)
};

// The monitor's latest look at the rank.
struct Tick {
  int64_t now_ns = 0;
  int64_t poller_seen_ns = 0;  // when the device poller last finished a pass; 0 without one
  int64_t wrote_ns = 0;        // when the rank was last seen saving or loading
  uint64_t events = 0;         // how many the rank had appended
  STEPWATCH_FIELDS(now_ns, poller_seen_ns, wrote_ns, events)
};

struct Exit {
  int64_t time_ns = 0;
  bool status_known = false;
  int32_t code = 0;
  int32_t signal = 0;
  bool out_of_memory = false;
  STEPWATCH_FIELDS(time_ns, status_known, code, signal, out_of_memory)
};

// From here on the rank is being stopped, so what it does says nothing about the cause.
struct Teardown {
  enum class Reason : uint8_t {
    kLauncherSignalled,
    kLauncherSawFailure,
    kParentSignal,
    kOtherSignal,
    kDeadlock,
    kHangTimeout,
    kStartupTimeout,
    kStop,  // it exited in the course of a Stop
  };
  int64_t time_ns = 0;
  Reason reason{};
  int32_t signal = 0;
  STEPWATCH_FIELDS(time_ns, reason, signal)
};

struct ThreadStack {
  std::string name;
  bool is_main = false;  // after a crash, the thread that crashed
  bool holds_gil = false;
  Stack stack;
  STEPWATCH_FIELDS(name, is_main, holds_gil, stack)
};

struct ProcessState {
  int32_t pid = 0;
  char state = '?';     // as in /proc/PID/stat
  std::string syscall;  // what the main thread is blocked in, if known
  std::string file;
  std::vector<ThreadStack> threads;
  Stack native_stack;
  STEPWATCH_FIELDS(pid, state, syscall, file, threads, native_stack)
};

// A look at a rank from outside.
struct Sample {
  int64_t time_ns = 0;
  ProcessState process;
  std::vector<ProcessState> workers;
  std::vector<std::string> unseen;  // what could not be read, and why
  STEPWATCH_FIELDS(time_ns, process, workers, unseen)
};

struct Crash {
  Stack stack;
  STEPWATCH_FIELDS(stack)
};

struct Commit {
  int64_t step = 0;
  std::string path;
  int64_t captured_ns = 0;  // when save() was called; 0 if it was loaded
  STEPWATCH_FIELDS(step, path, captured_ns)
};

// The totals of the rank's Checkpointers so far. Each such note replaces the one before.
struct Checkpoints {
  int64_t saves = 0;
  int64_t bytes = 0;
  int64_t writing_ns = 0;
  int64_t p99_ns = 0;  // of single writes, in the save where it was highest
  int64_t slowest_ns = 0;
  int64_t written_step = 0;
  std::optional<Commit> committed;
  STEPWATCH_FIELDS(saves, bytes, writing_ns, p99_ns, slowest_ns, written_step, committed)
};

// What the script says that a step does, over all ranks. 0: not given.
struct Workload {
  double tokens = 0;
  double flops = 0;
  double peak_flops = 0;  // of one rank's device, each second
  STEPWATCH_FIELDS(tokens, flops, peak_flops)
};

struct DeviceModel {
  std::string name;
  STEPWATCH_FIELDS(name)
};

// Totals since the process began.
struct CpuDelays {
  int64_t queued_ns = 0;     // its main thread could run, and had no core
  int64_t throttled_ns = 0;  // its cgroup had used up its quota
  STEPWATCH_FIELDS(queued_ns, throttled_ns)
};

// The rank holds a signal back, or its script has been told to stop. Each replaces the one before.
struct Stop {
  enum class Cause : uint8_t { kNone, kSignal, kRequest, kEviction };
  int64_t time_ns = 0;
  Cause cause{};  // kNone: the job has outlived the signal
  int32_t signal = 0;
  std::optional<int64_t> step;  // the agreed one, once the script has been told
  STEPWATCH_FIELDS(time_ns, cause, signal, step)
};

using Note = std::variant<Site, Label, Group, Role, DeviceInUse, Raised, Tick, Exit, Teardown,
                          Sample, Crash, Checkpoints, Workload, DeviceModel, CpuDelays, Stop>;

}  // namespace stepwatch
