// A verdict together with the digests behind it, from a live node or from a run directory.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

using DetectionTimes = std::map<std::string, double>;  // finding id -> Unix seconds

struct Report {
  int attempt = 0;
  int32_t world_size = 0;
  Limits limits;
  std::vector<Digest> digests;  // by rank, without the missing ones
  bool has_copies = false;
  std::vector<Contacts> contacts;
  Verdict verdict;
};

struct UnreadableRecord : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `path` is a run directory or one attempt's folder. Uses whatever is intact, notes the rest, and
// throws UnreadableRecord only if nothing is.
Report ReadReport(const std::filesystem::path& path, std::optional<int> attempt);
// Adds what has changed to the report's verdict.
void CompareWithBaseline(Report& report, const Report& baseline);

Job JobOf(const std::vector<const Digest*>& digests, const Limits& limits);
void StampDetectionTimes(Verdict& verdict, const DetectionTimes& times);

}  // namespace stepwatch
