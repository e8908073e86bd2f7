// Tells the ranks that died of their own fault from those that followed, and words the findings.
#pragma once

#include <optional>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

enum class Fate {
  kNoRecord,
  kRunning,
  kFinished,  // it left its groups, or its script ended, without an error
  kDied,
  kStopped,   // by a signal meant for the whole job, or as a result of another rank's fault
  kTimedOut,  // aborted, as torch's watchdog does, after a long wait
};

std::vector<Fate> JudgeFates(const Job& job, const Silence& silence);

// One finding for each way and place of dying.
std::vector<Finding> DescribeDeaths(const Job& job, const std::vector<Fate>& fates);

// `explained` says that a fault was found, which accounts for a launcher's own signals.
std::optional<Finding> DescribePreemption(const Job& job, const std::vector<Fate>& fates,
                                          bool explained);

}  // namespace stepwatch
