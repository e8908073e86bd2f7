// A verdict together with the digests behind it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

using DetectionTimes = std::map<std::string, double>;  // finding id -> Unix seconds

struct Report {
  int32_t world_size = 0;
  Limits limits;
  std::vector<Digest> digests;  // by rank, without the missing ones
  bool has_copies = false;
  std::vector<Contacts> contacts;
  Verdict verdict;
};

// Adds what has changed to the report's verdict.
void CompareWithBaseline(Report& report, const Report& baseline);

Job JobOf(const Report& report);
Job JobOf(const std::vector<const Digest*>& digests, const Limits& limits);
void StampDetectionTimes(Verdict& verdict, const DetectionTimes& times);

}  // namespace stepwatch
