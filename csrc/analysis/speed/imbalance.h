// Work that is uneven by design or by data, with no machine to blame.
#pragma once

#include <optional>

#include "analysis/finding.h"
#include "analysis/speed/step_table.h"
#include "analysis/speed/transfers.h"

namespace stepwatch {

// Among the ranks of a role: the slowest changes, or is slow only now and then.
std::optional<Finding> FindUnevenSteps(const StepTable& table, Rows rows,
                                       const Transfers& transfers);
// Among roles.
std::optional<Finding> FindHeavyStage(const StepTable& table, Rows rows);

}  // namespace stepwatch
