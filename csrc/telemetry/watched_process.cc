#include "telemetry/watched_process.h"

#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "record/event.h"

namespace stepwatch {
namespace {

constexpr int64_t kSampleEveryNs = kSecond / 2;
constexpr int64_t kBytesOfASave = 512 << 10;  // in one sample
constexpr int64_t kBytesInACheckpoint = 16 << 10;
constexpr int64_t kBytesInALoad = 256 << 10;  // metrics threads read /proc all the time

}  // namespace

WatchedProcess::WatchedProcess(ProcFs procfs, int32_t pid)
    : procfs_(std::move(procfs)),
      pid_(pid),
      pidfd_(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))),
      start_ticks_(procfs_.Stat(pid).value_or(ProcessStat{}).start_ticks),
      oom_counter_(procfs_.OomCounterOf(pid)),
      oom_kills_(ProcFs::ReadOomKills(oom_counter_)),
      io_(procfs_.Io(pid)) {
  for (const std::filesystem::path& counter : procfs_.ThrottleCountersOf(pid)) {
    if (const auto reading = ProcFs::ReadThrottledNs(counter)) {
      throttle_readings_[counter] = *reading;
    }
  }
}

std::optional<Exit> WatchedProcess::CheckExit(int64_t now_ns) const {
  const std::optional<ProcessStat> stat = procfs_.Stat(pid_);
  if (!stat || stat->start_ticks != start_ticks_ || stat->state == 'X') {
    return ExitWith(ReapedStatus(pidfd_.fd()), now_ns);
  }
  if (stat->state != 'Z') return std::nullopt;
  // Without the right to read its I/O counters, its status reads 0 whatever it was.
  const bool masked = stat->wait_status == 0 && !io_;
  return ExitWith(masked ? std::nullopt : stat->wait_status, now_ns);
}

Exit WatchedProcess::ExitWith(std::optional<int> wait_status, int64_t now_ns) const {
  Exit exit{.time_ns = now_ns, .status_known = wait_status.has_value()};
  if (wait_status && WIFEXITED(*wait_status)) exit.code = WEXITSTATUS(*wait_status);
  if (wait_status && WIFSIGNALED(*wait_status)) exit.signal = WTERMSIG(*wait_status);
  exit.out_of_memory = exit.signal == SIGKILL && ProcFs::ReadOomKills(oom_counter_) > oom_kills_;
  return exit;
}

int64_t WatchedProcess::LastFlowNs(int64_t now_ns, bool in_save, bool in_load) {
  if (now_ns - sampled_ns_ < kSampleEveryNs) return flow_ns_;
  sampled_ns_ = now_ns;
  const std::optional<IoCounters> io = procfs_.Io(pid_);
  if (io && io_) {
    const int64_t written = io->written - io_->written;
    const int64_t saved = std::max(written, io->dirtied - io_->dirtied);
    const int64_t loaded = std::max(io->read - io_->read, io->fetched - io_->fetched);
    if (written >= kBytesOfASave || (in_save && saved >= kBytesInACheckpoint) ||
        (in_load && loaded >= kBytesInALoad)) {
      flow_ns_ = now_ns;
    } else if (in_save || in_load) {
      return flow_ns_;  // however slow the storage, its bytes add up
    }
  }
  io_ = io;
  return flow_ns_;
}

// A reading that fails leaves its total as it was, so totals never fall.
std::optional<CpuDelays> WatchedProcess::ReadCpuDelays() {
  const std::optional<int64_t> queued_ns = procfs_.QueuedNs(pid_);
  if (!queued_ns && throttle_readings_.empty()) return std::nullopt;
  delays_.queued_ns = std::max(delays_.queued_ns, queued_ns.value_or(0));
  for (auto& [counter, before_ns] : throttle_readings_) {
    const int64_t reading_ns = ProcFs::ReadThrottledNs(counter).value_or(before_ns);
    delays_.throttled_ns += std::max<int64_t>(0, reading_ns - before_ns);
    before_ns = reading_ns;
  }
  return delays_;
}

}  // namespace stepwatch
