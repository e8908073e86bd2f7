// Sorts ranks into roles, since only ranks that do the same work can be compared.
#pragma once

#include <string>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

struct RoleMembers {
  std::string name;
  Ranks ranks;
};

// Ranks share a role if the user says so, or else if their usual step runs the same operations
// in groups of the same sizes and they hold the same place in their pipelines.
std::vector<RoleMembers> InferRoles(const Job& job);

}  // namespace stepwatch
