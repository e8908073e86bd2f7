#pragma once

#include "record/run_directory.h"
#include "watch/replay.h"

namespace stepwatch {

// For a run directory as monitors wrote it. The reader itself finds its files in Python.
inline Report ReadLatestAttempt(const std::filesystem::path& run) {
  std::vector<NodeFiles> nodes;
  for (const auto& [node, segments] : ListSegments(ListAttempts(run).rbegin()->second)) {
    NodeFiles& files = nodes.emplace_back();
    for (const std::filesystem::path& path : segments) files.push_back({path, path.filename()});
  }
  return ReadReport(nodes, Depth::kEverything);
}

}  // namespace stepwatch
