// Follows one process that is not our child: whether it is saving or loading, how long it was
// kept from a core, and how it ended.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>

#include "record/file.h"
#include "record/notes.h"
#include "telemetry/procfs.h"

namespace stepwatch {

class WatchedProcess {
 public:
  WatchedProcess(ProcFs procfs, int32_t pid);

  // Turns readable when the process ends; -1 before Linux 5.3.
  int wake_fd() const { return pidfd_.fd(); }

  // Nothing while it runs.
  std::optional<Exit> CheckExit(int64_t now_ns) const;
  Exit ExitWith(std::optional<int> wait_status, int64_t now_ns) const;

  // When it last wrote as much as a save does and a log does not, or read on in a load; 0 if never.
  int64_t LastFlowNs(int64_t now_ns, bool in_save, bool in_load);
  // Nothing where the kernel counts neither kind. Throttling counts from when watching began.
  std::optional<CpuDelays> ReadCpuDelays();

 private:
  ProcFs procfs_;
  int32_t pid_;
  File pidfd_;
  uint64_t start_ticks_;
  std::filesystem::path oom_counter_;
  std::optional<int64_t> oom_kills_;
  int64_t sampled_ns_ = 0;
  std::optional<IoCounters> io_;
  int64_t flow_ns_ = 0;
  std::map<std::filesystem::path, int64_t> throttle_readings_;
  CpuDelays delays_;
};

}  // namespace stepwatch
