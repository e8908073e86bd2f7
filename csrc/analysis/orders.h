#pragma once

#include <optional>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

inline void ExtendOrder(Digest&, uint32_t /*group*/, const Operation&) {}
inline void EndOrderOfStep(Digest&) {}
inline std::optional<Finding> FindSilentReordering(const Job&) { return {}; }

}  // namespace stepwatch
