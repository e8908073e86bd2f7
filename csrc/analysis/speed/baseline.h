// What has changed against a good run of the same job.
#pragma once

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// Adds the changes to `verdict`, with a finding if the job is slower than its own findings explain.
void CompareWithBaseline(const Job& job, const Verdict& baseline, int32_t baseline_size,
                         Verdict& verdict);

}  // namespace stepwatch
