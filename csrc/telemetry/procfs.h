// Reads what Linux tells about a process from outside, without pausing it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "record/notes.h"

namespace stepwatch {

struct ProcessStat {
  char state = '?';
  int32_t parent = 0;
  uint64_t start_ticks = 0;  // tells the process from a later one with the same pid
  std::optional<int> wait_status;
};

// In bytes. The first two rise only when a call returns; the others also during one huge call,
// and for mapped files, but not on every file system.
struct IoCounters {
  int64_t written = 0;
  int64_t read = 0;
  int64_t dirtied = 0;
  int64_t fetched = 0;
};

class ProcFs {
 public:
  // Tests put a fake proc/ and sys/ under `root`.
  explicit ProcFs(std::filesystem::path root = "/") : root_(std::move(root)) {}

  std::optional<ProcessStat> Stat(int32_t pid) const;
  // Leaves `syscall` and `file` empty without ptrace rights. May block on the process's locks.
  ProcessState Inspect(int32_t pid) const;
  std::vector<int32_t> Descendants(int32_t pid) const;
  std::optional<IoCounters> Io(int32_t pid) const;
  // How long its main thread has been ready to run, without a core.
  std::optional<int64_t> QueuedNs(int32_t pid) const;

  // The file that counts OOM kills among the process and its neighbours; it outlives them.
  std::filesystem::path OomCounterOf(int32_t pid) const;
  static std::optional<int64_t> ReadOomKills(const std::filesystem::path& counter);
  // The files that count throttling by a CPU quota: its cgroup's, and those of the ancestors.
  std::vector<std::filesystem::path> ThrottleCountersOf(int32_t pid) const;
  static std::optional<int64_t> ReadThrottledNs(const std::filesystem::path& counter);

 private:
  struct Cgroup {
    std::filesystem::path mount;
    std::filesystem::path path;  // relative
    bool is_v2 = false;
  };

  // The process's cgroups that may have this controller.
  std::vector<Cgroup> CgroupsOf(int32_t pid, const std::string& controller) const;
  std::filesystem::path Of(int32_t pid) const { return root_ / "proc" / std::to_string(pid); }

  std::filesystem::path root_;
};

// The wait status of a process that another one has reaped. Needs Linux 6.15.
std::optional<int> ReapedStatus(int pidfd);

}  // namespace stepwatch
