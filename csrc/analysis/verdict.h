// The second stage of the analysis: all digests -> findings and an action. It reads no clock.
#pragma once

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

enum class Scope {
  kPresent,   // what the live monitor should say now
  kWholeRun,  // also what has passed, and what was not measured
};

Verdict Judge(const Job& job, Scope scope);
// With what JudgeSpeed gave, which is the dearest part and changes slowly.
Verdict Judge(const Job& job, Scope scope, Verdict of_speed);

}  // namespace stepwatch
