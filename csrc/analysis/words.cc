#include "analysis/words.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace stepwatch {
namespace {

template <size_t kSize>
std::string_view NameAt(const std::array<const char*, kSize>& names, size_t index,
                        std::string_view otherwise) {
  return index < kSize && names[index] != nullptr ? names[index] : otherwise;
}

std::string FileName(const std::string& path) { return path.substr(path.rfind('/') + 1); }

bool IsInstalled(const Frame& frame) {
  return absl::StrContains(frame.file, "/site-packages/") ||
         absl::StrContains(frame.file, "/dist-packages/");
}

// Python's own code, its trampolines (which have no line), and what torch.compile generates.
bool IsMachinery(const Frame& frame) {
  return frame.line <= 0 || frame.file.starts_with("<frozen ") ||
         frame.file.starts_with("<eval_with_key>") ||
         absl::StrContains(frame.file, "/torchinductor_") ||
         (absl::StrContains(frame.file, "/lib/python3") && !IsInstalled(frame));
}

}  // namespace

std::string RankList(Ranks ranks) {
  constexpr size_t kMostRuns = 8;
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (runs.size() == kMostRuns) {
      runs.back() += absl::StrCat(" and ", ranks.size() - first, " more");
      break;
    }
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? absl::StrCat(ranks[first])
                                 : absl::StrCat(ranks[first], "-", ranks[last]));
  }
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(runs, ", "));
}

std::string RanksWithHosts(const Job& job, const Ranks& ranks) {
  std::set<std::string> hosts;
  std::string device;
  for (const int32_t rank : ranks) {
    if (const Digest* digest = job.Find(rank)) {
      hosts.insert(digest->identity.host);
      if (ranks.size() == 1 && !digest->device.empty()) device = ", " + digest->device;
    }
  }
  if (hosts.empty()) return RankList(ranks);
  const std::string where =
      hosts.size() <= 3 ? absl::StrJoin(hosts, ", ") : absl::StrCat(hosts.size(), " hosts");
  return absl::StrCat(RankList(ranks), " (", where, device, ")");
}

std::string Duration(int64_t nanoseconds) {
  const double seconds = Seconds(nanoseconds);
  if (seconds < 1) return absl::StrFormat("%.3g ms", seconds * 1e3);
  if (seconds < 10) return absl::StrFormat("%.1f s", seconds);
  if (seconds < 600) return absl::StrFormat("%.0f s", seconds);
  return absl::StrFormat("%.0f min", seconds / 60);
}

std::string Bytes(double bytes) {
  const char* const kUnits[] = {"bytes", "kB", "MB", "GB", "TB"};
  size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1000;
  return absl::StrFormat("%.3g %s", bytes, kUnits[unit]);
}

std::string SignalName(int signal) {
  constexpr std::array<const char*, 16> kNames = {
      nullptr,  "SIGHUP",  "SIGINT",  "SIGQUIT", "SIGILL",  "SIGTRAP", "SIGABRT", "SIGBUS",
      "SIGFPE", "SIGKILL", "SIGUSR1", "SIGSEGV", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGTERM"};
  return std::string(NameAt(kNames, signal, absl::StrCat("signal ", signal)));
}

std::string_view OpName(Op op) {
  constexpr std::array<const char*, 13> kNames = {
      nullptr,  "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce",
      "gather", "scatter",    "barrier",    "send",           "recv",       "new_group"};
  return NameAt(kNames, static_cast<size_t>(op), "collective");
}

std::string_view DtypeName(uint8_t dtype) {
  constexpr std::array<const char*, 25> kNames = {
      "uint8",   "int8",      "int16",       "int32",        "int64", "float16", "float32",
      "float64", "complex32", "complex64",   "complex128",   "bool",  nullptr,   nullptr,
      nullptr,   "bfloat16",  nullptr,       nullptr,        nullptr, nullptr,   nullptr,
      nullptr,   nullptr,     "float8_e5m2", "float8_e4m3fn"};
  return NameAt(kNames, dtype, "another type");
}

std::string Describe(const Group& group, const Operation& operation) {
  if (operation.op == Op::kJoin) {
    return group.is_default ? "init_process_group" : "new_group for group " + group.name;
  }
  const std::string name(OpName(operation.op));
  if (!IsPointToPoint(operation.op)) {
    return absl::StrCat(name, " #", operation.seq, " of group ", group.name);
  }
  return absl::StrCat(name, operation.op == Op::kSend ? " to " : " from ",
                      operation.peer == kNoPeer ? "any rank" : RankList({operation.peer}),
                      operation.tag != 0 ? absl::StrCat(" with tag ", operation.tag) : "",
                      " in group ", group.name);
}

std::string Signature(const Operation& operation) {
  std::string text(OpName(operation.op));
  if (operation.agreed_bytes() > 0) {
    absl::StrAppend(&text, " of ", operation.bytes, " bytes of ",
                    std::string(DtypeName(operation.dtype)));
  }
  if (operation.peer != kNoPeer && !IsPointToPoint(operation.op)) {
    absl::StrAppend(&text, " with root ", operation.peer);
  }
  return text;
}

std::optional<Frame> UserFrame(const Digest& rank, const Stack& stack) {
  std::optional<Frame> in_library;
  for (const Frame& frame : stack) {
    const auto holds = [&](const std::string& path) { return frame.file.starts_with(path); };
    if (IsMachinery(frame) || std::ranges::any_of(rank.identity.framework_paths, holds)) {
      continue;
    }
    if (!IsInstalled(frame)) return frame;
    if (!in_library) in_library = frame;
  }
  return in_library || stack.empty() ? in_library : stack.front();
}

const Stack& SiteStack(const Digest& rank, uint32_t site) {
  static const Stack kNone;
  const Site* found = ById(rank.sites, site);
  return found != nullptr ? found->stack : kNone;
}

std::string Place(const Frame& frame) {
  return absl::StrCat(FileName(frame.file), ":", frame.line, " in ", frame.function);
}

std::string SiteSuffix(const Digest& rank, uint32_t site) {
  const std::optional<Frame> frame = UserFrame(rank, SiteStack(rank, site));
  return frame ? absl::StrCat(" (", FileName(frame->file), ":", frame->line, ")") : "";
}

void AppendGain(Finding& finding) {
  const double cost = std::min(finding.cost.value_or(0), 0.99);
  const bool has_passed = finding.figures.contains("until_step");
  if (cost < 0.005) {
    finding.summary +=
        has_passed ? "; that cost next to nothing" : "; that costs next to nothing so far";
  } else if (has_passed) {
    absl::StrAppendFormat(&finding.summary, "; that cost %.0f%% of the throughput meanwhile",
                          100 * cost);
  } else {
    absl::StrAppendFormat(&finding.summary, "; without that the job would run %.0f%% faster",
                          100 * cost / (1 - cost));
  }
}

void Locate(Finding& finding, const Digest& rank, const Stack& stack) {
  finding.stack = stack;
  finding.location = UserFrame(rank, stack);
  finding.at = finding.location ? Place(*finding.location) : "";
}

void LocateByLastCall(Finding& finding, const Digest& rank) {
  const bool in_phase = !rank.phases.empty() && rank.phases.back().kind != PhaseKind::kUser &&
                        rank.phases.back().flags == 0;
  Locate(finding, rank, SiteStack(rank, in_phase ? rank.phases.back().site : rank.last_site));
  if (finding.location && !in_phase) {
    finding.at = "after " + finding.at + ", its last recorded call";
  }
}

}  // namespace stepwatch
