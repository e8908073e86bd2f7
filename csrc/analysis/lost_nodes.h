// Tells, from who stopped hearing whom, a dead node from a cut network and from a lost monitor.
#pragma once

#include <optional>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

class Outage {
 public:
  explicit Outage(const Job& job);

  // The job without the ranks whose digests have stopped following them.
  const Job& rest() const { return rest_ ? *rest_ : job_; }
  // Puts the loss of a node, if there was one, in place of the findings that follow from it.
  void Explain(std::vector<Finding>& findings) const;

 private:
  void Forget(const Ranks& ranks);

  const Job& job_;
  std::optional<Job> rest_;
  std::optional<Finding> finding_;
  bool came_later_ = false;  // the job stood still already
};

}  // namespace stepwatch
