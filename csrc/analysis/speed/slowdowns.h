// A job that is slower than it was, with no single rank at fault.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "analysis/finding.h"
#include "analysis/speed/change_points.h"
#include "analysis/speed/step_table.h"
#include "analysis/speed/transfers.h"

namespace stepwatch {

// Step times wander more than ranks differ.
inline double LeastSlowdown(double straggler_threshold) { return 1.5 * straggler_threshold; }

// Of the steps as they would be without the stragglers.
Levels LevelsOf(const StepTable& table);
StepParts PartsOf(const StepTable& table, Steps steps, const Transfers& transfers);

// With the kind, cause and advice that the part that grew most calls for. Its summary lacks only
// what `after` is slower than, which `than` gives.
Finding DescribeGrowth(const StepParts& before, const StepParts& after, double factor,
                       std::string_view than);

// Call before anything but the stragglers is taken out of the table.
std::optional<Finding> DescribeRise(const StepTable& table, const Rise& rise,
                                    const Transfers& transfers);

}  // namespace stepwatch
