// Single steps that take far longer than those around them.
#pragma once

#include <optional>
#include <vector>

#include "analysis/finding.h"
#include "analysis/speed/step_table.h"

namespace stepwatch {

class Spikes {
 public:
  explicit Spikes(const StepTable& table);

  std::vector<Spike> Longest() const;
  // Of those in which all ranks pause together, for no reason that the record shows.
  std::optional<Finding> Find(Rows rows) const;

 private:
  const StepTable& table_;
  std::vector<float> usual_;  // for each row
  std::vector<size_t> rows_;
  std::vector<size_t> unscheduled_;
};

}  // namespace stepwatch
