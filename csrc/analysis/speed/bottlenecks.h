// What takes a large part of every rank's step without being training.
#pragma once

#include <optional>

#include "analysis/finding.h"
#include "analysis/speed/step_table.h"
#include "analysis/speed/transfers.h"

namespace stepwatch {

// The first two take what they find out of the table.
std::optional<Finding> FindStarvation(StepTable& table, Rows rows);
std::optional<Finding> FindCollections(StepTable& table, Rows rows);
std::optional<Finding> FindExposedTransfers(const StepTable& table, Rows rows,
                                            const Transfers& transfers);

}  // namespace stepwatch
