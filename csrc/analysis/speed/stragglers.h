// Finds the ranks and nodes that are persistently slow, why, and what they cost.
#pragma once

#include "analysis/finding.h"
#include "analysis/speed/step_table.h"

namespace stepwatch {

// Adds findings and role scores, and takes what it finds out of the table.
void AddStragglers(StepTable& table, bool only_ongoing, Verdict& verdict);

}  // namespace stepwatch
