// Replays the files of one attempt into digests, and judges them.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "watch/report.h"

namespace stepwatch {

struct RecordFile {
  std::filesystem::path path;
  std::string name;  // for messages: the path may be that of a temporary copy
};

using NodeFiles = std::vector<RecordFile>;  // oldest first

enum class Depth {
  kEverything,
  kOutcome,  // the same findings, from closing snapshots where there are any; damage may go unseen
};

struct UnreadableRecord : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Uses whatever is intact, notes the rest, and throws UnreadableRecord only if nothing is.
Report ReadReport(const std::vector<NodeFiles>& nodes, Depth depth);

}  // namespace stepwatch
