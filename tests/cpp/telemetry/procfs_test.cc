#include "telemetry/procfs.h"

#include <gmock/gmock.h>
#include <sys/syscall.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "record/event.h"
#include "telemetry/watched_process.h"
#include "temporary_folder.h"

namespace stepwatch {
namespace {

constexpr int32_t kPid = 99'999'999;  // above any real one

class FakeRoot : public testing::Test {
 protected:
  FakeRoot() {
    WriteStat(kPid, 'S', 1);
    WriteBytes(0);
  }

  void WriteStat(int32_t pid, char state, int32_t parent, int wait_status = 0) {
    std::string text = std::to_string(pid) + " (a) Z (b) " + state + " " + std::to_string(parent);
    for (int field = 5; field < 52; ++field) text += " 1";
    root.Write("proc/" + std::to_string(pid) + "/stat",
               text + " " + std::to_string(wait_status) + "\n");
  }
  void WriteBytes(int64_t count) {
    root.Write(own + "io", "rchar: 5\nwchar: " + std::to_string(count) + "\n");
  }

  TemporaryFolder root;
  const std::string own = "proc/" + std::to_string(kPid) + "/";
  ProcFs procfs{root.path()};
};

TEST_F(FakeRoot, NamesTheFileOfABlockedRead) {
  root.Write(own + "syscall",
             std::to_string(SYS_read) + " 0x1a 0x7f00 0x2000 0 0 0 0x7ffe 0x7f6e\n");
  std::filesystem::create_directory(root.path() / own / "fd");
  std::filesystem::create_symlink("/mnt/ds/00417.tar", root.path() / own / "fd/26");
  const ProcessState process = procfs.Inspect(kPid);
  EXPECT_EQ(process.state, 'S');
  EXPECT_EQ(process.syscall, "read");
  EXPECT_EQ(process.file, "/mnt/ds/00417.tar");
}

TEST_F(FakeRoot, FindsGrandchildrenAndNoOthers) {
  WriteStat(7, 'S', kPid);
  WriteStat(8, 'R', 7);
  WriteStat(9, 'S', 1);
  EXPECT_THAT(procfs.Descendants(kPid), testing::ElementsAre(7, 8));
}

TEST_F(FakeRoot, ASigkillIsAnOomKillOnlyIfTheCgroupCountedOne) {
  for (const auto& [membership, counter] :
       {std::pair("0::/job\n", "sys/fs/cgroup/job/memory.events"),
        std::pair("4:memory:/job\n0::/\n", "sys/fs/cgroup/memory/job/memory.oom_control"),
        std::pair("0::/hidden\n", "proc/vmstat")}) {
    root.Write(own + "cgroup", membership);
    root.Write(counter, "oom_kill_disable 0\noom_kill 3\n");
    WriteStat(kPid, 'S', 1);
    const WatchedProcess process(procfs, kPid);
    EXPECT_FALSE(process.CheckExit(1));
    WriteStat(kPid, 'Z', 1, SIGKILL);
    EXPECT_FALSE(process.CheckExit(1).value_or(Exit{.out_of_memory = true}).out_of_memory);
    root.Write(counter, "oom_kill_disable 0\noom_kill 4\n");
    EXPECT_TRUE(process.CheckExit(1).value_or(Exit{}).out_of_memory) << counter;
  }
}

TEST_F(FakeRoot, ThrottlingIsFoundWhereverTheQuotaSits) {
  const auto v1 = [](int ms) {
    return absl::StrCat("nr_throttled 2\nthrottled_time ", ms, "000000");
  };
  const auto v2 = [](int ms) { return absl::StrCat("usage_usec 9\nthrottled_usec ", ms, "000\n"); };
  for (const auto& [membership, folder] : {
           std::pair("0::/pod/job\n", "pod/job"),
           std::pair("0::/pod/job\n", "pod"),
           std::pair("0::/\n", "."),
           std::pair("0::/not/mounted\n", "."),
           std::pair("5:cpuset:/a\n4:cpu,cpuacct:/pod/job\n0::/\n", "cpu,cpuacct/pod"),
           std::pair("4:cpuacct,cpu:/job\n", "cpu/job"),
           std::pair("4:cpu,cpuacct:/docker/1f\n", "cpu,cpuacct"),
       }) {
    SCOPED_TRACE(absl::StrCat(membership, " with the quota on ", folder));
    std::filesystem::remove_all(root.path() / "sys");
    const std::string counter = absl::StrCat("sys/fs/cgroup/", folder, "/cpu.stat");
    const bool is_v2 = membership[0] == '0';
    root.Write(own + "cgroup", membership);
    root.Write(counter, is_v2 ? v2(40) : v1(40));
    WatchedProcess process(procfs, kPid);
    root.Write(counter, is_v2 ? v2(47) : v1(47));
    EXPECT_EQ(process.ReadCpuDelays().value_or(CpuDelays{}).throttled_ns, 7 * kMillisecond);
  }
}

TEST_F(FakeRoot, CpuDelaysAreMissingWhereNothingCountsThemAndNeverFall) {
  root.Write("sys/fs/cgroup/cpu.stat", "throttled_usec 1\n");
  root.Write("sys/fs/cgroup/cpuset/cpu.stat", "throttled_time 1\n");
  root.Write(own + "cgroup", "3:cpuset:/\n0::/../another\n");
  EXPECT_FALSE(WatchedProcess(procfs, kPid).ReadCpuDelays());

  root.Write(own + "cgroup", "0::/job\n");
  root.Write("sys/fs/cgroup/job/cpu.stat", "throttled_usec 0\n");
  WatchedProcess process(procfs, kPid);
  root.Write(own + "schedstat", "900 250 7\n");
  root.Write("sys/fs/cgroup/cpu.stat", "throttled_usec 3\n");
  root.Write("sys/fs/cgroup/job/cpu.stat", "throttled_usec 4\n");
  for (int reading = 0; reading < 2; ++reading) {
    const CpuDelays delays = process.ReadCpuDelays().value_or(CpuDelays{});
    EXPECT_EQ(delays.queued_ns, 250);
    EXPECT_EQ(delays.throttled_ns, 6000);
    std::filesystem::remove_all(root.path() / "sys");
    root.Write(own + "schedstat", "garbage");
  }
}

TEST_F(FakeRoot, AStatusThatWeMayNotReadIsUnknownAndNotSuccess) {
  std::filesystem::remove(root.path() / own / "io");
  const WatchedProcess process(procfs, kPid);
  WriteStat(kPid, 'Z', 1);
  EXPECT_FALSE(process.CheckExit(1).value_or(Exit{.status_known = true}).status_known);
}

TEST_F(FakeRoot, LoggingIsNotSavingButASlowCheckpointIs) {
  WatchedProcess process(procfs, kPid);
  for (int second = 1; second <= 9; ++second) {
    WriteBytes(int64_t{5000} * second);
    EXPECT_EQ(process.LastFlowNs(second * kSecond, second > 5, false),
              second < 9 ? 0 : 9 * kSecond);
  }
}

TEST_F(FakeRoot, ReadsCountOnlyInALoadAndOneHugeWriteOnlyInASave) {
  for (const std::string counter : {"rchar", "read_bytes", "write_bytes"}) {
    WriteBytes(0);
    WatchedProcess process(procfs, kPid);
    const bool writes = counter == "write_bytes";
    root.Write(own + "io", counter + ": 1000000\n");
    EXPECT_EQ(process.LastFlowNs(kSecond, false, false), 0);
    root.Write(own + "io", counter + ": 2000000\n");
    EXPECT_EQ(process.LastFlowNs(2 * kSecond, !writes, writes), 0);
    EXPECT_EQ(process.LastFlowNs(3 * kSecond, writes, !writes), 3 * kSecond) << counter;
  }
}

}  // namespace
}  // namespace stepwatch
