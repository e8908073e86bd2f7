// Decides whether the monitors end a job.
#pragma once

#include <optional>

#include "analysis/hangs.h"
#include "analysis/job.h"

namespace stepwatch {

std::optional<Teardown::Reason> ReasonToEnd(const Job& job, const Silence& silence,
                                            const Hangs& hangs);

}  // namespace stepwatch
