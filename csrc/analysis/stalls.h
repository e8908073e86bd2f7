// Words the findings about ranks that stopped on their own: where, and on what.
#pragma once

#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// One finding for each cause and place.
std::vector<Finding> DescribeStalls(const Job& job, const Ranks& stalled, int64_t quiet_ns);

// `missing` may hold ranks that have no record.
Finding DescribeRendezvous(const Job& job, const Ranks& missing, int64_t quiet_ns);

}  // namespace stepwatch
