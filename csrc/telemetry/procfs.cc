#include "telemetry/procfs.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <map>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "record/file.h"

namespace stepwatch {
namespace {

namespace fs = std::filesystem;

enum class Subject { kNone, kDescriptor, kPath };  // the first argument, or a path in the second

struct Syscall {
  int64_t number;
  const char* name;
  Subject subject;
};

constexpr Syscall kSyscalls[] = {
    {SYS_read, "read", Subject::kDescriptor},
    {SYS_pread64, "read", Subject::kDescriptor},
    {SYS_readv, "read", Subject::kDescriptor},
    {SYS_write, "write", Subject::kDescriptor},
    {SYS_pwrite64, "write", Subject::kDescriptor},
    {SYS_writev, "write", Subject::kDescriptor},
    {SYS_fsync, "fsync", Subject::kDescriptor},
    {SYS_fdatasync, "fsync", Subject::kDescriptor},
    {SYS_close, "close", Subject::kDescriptor},
    {SYS_flock, "flock", Subject::kDescriptor},
    {SYS_fcntl, "fcntl", Subject::kDescriptor},
    {SYS_ioctl, "ioctl", Subject::kDescriptor},
    {SYS_getdents64, "readdir", Subject::kDescriptor},
    {SYS_recvfrom, "recv", Subject::kDescriptor},
    {SYS_recvmsg, "recv", Subject::kDescriptor},
    {SYS_sendto, "send", Subject::kDescriptor},
    {SYS_connect, "connect", Subject::kDescriptor},
    {SYS_openat, "open", Subject::kPath},
    {SYS_newfstatat, "stat", Subject::kPath},
    {SYS_statx, "stat", Subject::kPath},
    {SYS_futex, "futex", Subject::kNone},
    {SYS_nanosleep, "sleep", Subject::kNone},
    {SYS_clock_nanosleep, "sleep", Subject::kNone},
    {SYS_pselect6, "select", Subject::kNone},
    {SYS_ppoll, "poll", Subject::kNone},
    {SYS_epoll_pwait, "poll", Subject::kNone},
    {SYS_wait4, "wait", Subject::kNone},
#ifdef SYS_poll
    {SYS_poll, "poll", Subject::kNone},
    {SYS_select, "select", Subject::kNone},
    {SYS_epoll_wait, "poll", Subject::kNone},
#endif
};

std::string Read(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::vector<std::string> Words(const std::string& text) {
  return absl::StrSplit(text, absl::ByAnyChar(" \n"), absl::SkipEmpty());
}

template <class Number>
std::optional<Number> Parse(const std::string& text) {
  Number number{};
  return absl::SimpleAtoi(text, &number) ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> NumberAfter(const std::vector<std::string>& words, const std::string& key) {
  const auto found = std::ranges::find(words, key);
  if (found == words.end() || found + 1 == words.end()) return std::nullopt;
  return Parse<int64_t>(found[1]);
}

std::string StringAt(const fs::path& memory, uint64_t address) {
  const File file(open(memory.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, PATH_MAX + 1> text{};
  return pread(file.fd(), text.data(), PATH_MAX, static_cast<off_t>(address)) > 0 ? text.data()
                                                                                  : "";
}

}  // namespace

std::optional<ProcessStat> ProcFs::Stat(int32_t pid) const {
  // proc(5) numbers the fields from 1. The second is the name, which may hold anything.
  constexpr size_t kState = 3, kParent = 4, kStartTime = 22, kExitCode = 52;
  const std::string text = Read(Of(pid) / "stat");
  const std::vector<std::string> fields = Words("- - - " + text.substr(text.rfind(')') + 1));
  if (fields.size() <= kStartTime) return std::nullopt;
  ProcessStat stat{.state = fields[kState].front(),
                   .parent = Parse<int32_t>(fields[kParent]).value_or(0),
                   .start_ticks = Parse<uint64_t>(fields[kStartTime]).value_or(0)};
  if (stat.state == 'Z' && fields.size() > kExitCode) {
    stat.wait_status = Parse<int>(fields[kExitCode]);
  }
  return stat;
}

ProcessState ProcFs::Inspect(int32_t pid) const {
  ProcessState process{.pid = pid, .state = Stat(pid).value_or(ProcessStat{}).state};
  const std::vector<std::string> call = Words(Read(Of(pid) / "syscall"));
  if (call.size() < 3) return process;
  const Syscall* known =
      std::ranges::find(kSyscalls, Parse<int64_t>(call[0]).value_or(-1), &Syscall::number);
  if (known == std::end(kSyscalls)) return process;
  process.syscall = known->name;
  const auto argument = [&](size_t index) {
    return std::strtoull(call[index].c_str(), nullptr, 16);
  };
  std::error_code ignored;
  if (known->subject == Subject::kDescriptor) {
    process.file = fs::read_symlink(Of(pid) / "fd" / std::to_string(argument(1)), ignored);
  } else if (known->subject == Subject::kPath) {
    process.file = StringAt(Of(pid) / "mem", argument(2));
  }
  return process;
}

std::vector<int32_t> ProcFs::Descendants(int32_t pid) const {
  std::multimap<int32_t, int32_t> children;
  for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "proc")) {
    const std::optional<int32_t> other = Parse<int32_t>(entry.path().filename());
    const std::optional<ProcessStat> stat = other ? Stat(*other) : std::nullopt;
    if (stat && stat->state != 'Z') children.emplace(stat->parent, *other);
  }
  std::vector<int32_t> found = {pid};
  for (size_t next = 0; next < found.size(); ++next) {
    const auto [first, last] = children.equal_range(found[next]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
    children.erase(first, last);
  }
  found.erase(found.begin());
  return found;
}

std::optional<IoCounters> ProcFs::Io(int32_t pid) const {
  const std::vector<std::string> words = Words(Read(Of(pid) / "io"));
  if (words.empty()) return std::nullopt;
  const auto count = [&](const char* key) { return NumberAfter(words, key).value_or(0); };
  return IoCounters{count("wchar:"), count("rchar:"), count("write_bytes:"), count("read_bytes:")};
}

std::optional<int64_t> ProcFs::QueuedNs(int32_t pid) const {
  const std::vector<std::string> words = Words(Read(Of(pid) / "schedstat"));
  return words.size() < 2 ? std::nullopt : Parse<int64_t>(words[1]);
}

std::vector<ProcFs::Cgroup> ProcFs::CgroupsOf(int32_t pid, const std::string& controller) const {
  const fs::path mounts = root_ / "sys/fs/cgroup";
  std::vector<Cgroup> cgroups;
  const std::vector<std::string> lines = absl::StrSplit(Read(Of(pid) / "cgroup"), '\n');
  for (const std::string& line : lines) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    // Seen from another namespace, the path may lead out of the mount.
    if (fields.size() != 3 || fields[2].starts_with("/..")) continue;
    const fs::path path = fs::path(fields[2]).relative_path();
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (fields[1].empty()) {
      cgroups.push_back({mounts, path, true});
    } else if (std::ranges::count(controllers, controller) > 0) {
      std::error_code ignored;
      const bool is_named_in_full = fs::exists(mounts / fields[1], ignored);
      cgroups.push_back({mounts / (is_named_in_full ? fields[1] : controller), path, false});
    }
  }
  return cgroups;
}

fs::path ProcFs::OomCounterOf(int32_t pid) const {
  for (const auto& [mount, path, is_v2] : CgroupsOf(pid, "memory")) {
    fs::path counter = mount / path / (is_v2 ? "memory.events" : "memory.oom_control");
    if (ReadOomKills(counter)) return counter;
  }
  return root_ / "proc/vmstat";
}

std::optional<int64_t> ProcFs::ReadOomKills(const fs::path& counter) {
  return NumberAfter(Words(Read(counter)), "oom_kill");
}

std::vector<fs::path> ProcFs::ThrottleCountersOf(int32_t pid) const {
  std::vector<fs::path> counters;
  for (const Cgroup& cgroup : CgroupsOf(pid, "cpu")) {
    // In a container the mount itself is often the cgroup, and the path names nothing under it.
    for (fs::path path = cgroup.path;; path = path.parent_path()) {
      const fs::path counter = cgroup.mount / path / "cpu.stat";
      if (ReadThrottledNs(counter)) counters.push_back(counter);
      if (path.empty()) break;
    }
  }
  return counters;
}

std::optional<int64_t> ProcFs::ReadThrottledNs(const fs::path& counter) {
  const std::vector<std::string> words = Words(Read(counter));
  const std::optional<int64_t> microseconds = NumberAfter(words, "throttled_usec");
  return microseconds ? *microseconds * 1000 : NumberAfter(words, "throttled_time");
}

std::optional<int> ReapedStatus(int pidfd) {
  // struct pidfd_info and PIDFD_GET_INFO, which older kernel headers lack.
  constexpr uint64_t kExitInfo = 1 << 3;
  struct {
    uint64_t mask = kExitInfo;
    uint64_t cgroup = 0;
    uint32_t ids[11] = {};
    int32_t wait_status = 0;
  } info;
  if (ioctl(pidfd, _IOWR(0xff, 11, decltype(info)), &info) != 0 || (info.mask & kExitInfo) == 0) {
    return std::nullopt;
  }
  return info.wait_status;
}

}  // namespace stepwatch
