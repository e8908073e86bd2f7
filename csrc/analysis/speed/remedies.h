// The causes that a rank's own time can be put down to, and the words that findings of speed share.
#pragma once

#include <string>

#include "absl/strings/str_cat.h"
#include "analysis/speed/step_table.h"

namespace stepwatch {

struct Cause {
  const char* name;
  float StepSummary::* of_rank;
  double StepParts::* of_job;
  double least_share;  // of the extra time, that it must explain
  const char* what;
  const char* advice;
};

inline constexpr Cause kGcCause = {
    "gc",
    &StepSummary::gc,
    &StepParts::gc,
    0.5,
    "garbage collection",
    "call gc.freeze() after start-up, and run with --gc-every 100, so that all ranks collect "
    "seldom and in the same step."};
inline constexpr Cause kDataCause = {
    "data",
    &StepSummary::data,
    &StepParts::data,
    0.5,
    "waiting for data",
    "give the loader more workers or lighter preprocessing, and check the storage that it reads."};

// Extra work brings extra queueing with it, so the last two must explain more.
inline constexpr Cause kCauses[] = {
    kGcCause,
    kDataCause,
    {"cpu", &StepSummary::throttled, &StepParts::throttled, 0.67, "throttling by a CPU quota",
     "raise the container's CPU limit, or run fewer loader workers and threads."},
    {"cpu", &StepSummary::queued, &StepParts::queued, 0.67, "waiting for a CPU core",
     "see what else runs on the host, and check the CPU affinity and the number of loader "
     "workers."},
};

// A cause that the monitor revises must not make a new finding of it.
inline std::string IdOfJobFinding(const Finding& finding) {
  const bool has_own_cure = finding.kind == "imbalance" || finding.cause == "data" ||
                            finding.cause == "gc" || finding.cause == "spikes";
  return has_own_cure ? absl::StrCat(finding.kind, "-", finding.cause) : finding.kind;
}

// A finding that blames no rank.
inline Finding OfTheJob(std::string kind, std::string cause, double cost) {
  Finding finding{.kind = std::move(kind), .cost = cost, .cause = std::move(cause)};
  finding.id = IdOfJobFinding(finding);
  return finding;
}

// "steps 40 to 119"
inline std::string StepSpan(const StepTable& table, Rows rows) {
  return absl::StrCat("steps ", table.rows[rows.begin].number, " to ",
                      table.rows[rows.end - 1].number);
}

}  // namespace stepwatch
