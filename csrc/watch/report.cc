#include "watch/report.h"

#include <algorithm>

#include "analysis/speed/baseline.h"

namespace stepwatch {

Job JobOf(const Report& report) {
  std::vector<const Digest*> digests;
  for (const Digest& digest : report.digests) digests.push_back(&digest);
  Job job = JobOf(digests, report.limits);
  job.has_copies = report.has_copies;
  job.contacts = report.contacts;
  return job;
}

void CompareWithBaseline(Report& report, const Report& baseline) {
  CompareWithBaseline(JobOf(report), baseline.verdict, baseline.world_size, report.verdict);
}

Job JobOf(const std::vector<const Digest*>& digests, const Limits& limits) {
  Job job{.limits = limits};
  for (const Digest* digest : digests) {
    job.by_rank.resize(std::max(job.size(), digest->identity.world_size));
    job.by_rank[digest->identity.rank] = digest;
  }
  return job;
}

void StampDetectionTimes(Verdict& verdict, const DetectionTimes& times) {
  for (Finding& finding : verdict.findings) {
    if (const auto time = times.find(finding.id); time != times.end()) {
      finding.detected_at = time->second;
    }
  }
}

}  // namespace stepwatch
