#pragma once

#include <optional>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

inline void ObserveLoss(Losses&, const Event&) {}
inline std::vector<Finding> FindNumerics(const Job&, bool /*only_ongoing*/) { return {}; }

}  // namespace stepwatch
