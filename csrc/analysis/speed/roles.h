// Sorts ranks into roles, since only ranks that do the same work can be compared.
#pragma once

#include "analysis/speed/step_table.h"

namespace stepwatch {

// Fills in the table's roles and pipelines. Ranks share a role if the user says so, or else if
// their usual step runs the same operations in groups of the same sizes and they hold the same
// place in their pipelines.
void InferRoles(StepTable& table);

// Makes a role of some members of another.
void SplitOff(StepTable& table, RoleMembers part);

// The commonest of its latest steps up to this ordinal. The rank must have a summary.
const StepSummary& UsualStep(const Digest& rank, int64_t last_ordinal = INT64_MAX);

}  // namespace stepwatch
