// Decides who is to blame when ranks disagree on what to run.
//
// A clear majority is taken to be right. Without one, the blame goes to the rank that broke its
// own habit first, which may be many steps before the operation where the job came to rest.
#pragma once

#include "analysis/finding.h"
#include "analysis/wait_graph.h"

namespace stepwatch {

// Dates and places the finding at the departure, and puts that first in its evidence.
void CiteDeparture(Finding& finding, const Digest& rank, const Departure& departure);

Finding DescribeDisagreement(const Job& job, const Meeting& meeting);
// Some members finished for good without entering the meeting.
Finding DescribeUnevenEnd(const Job& job, const Meeting& meeting);
Finding DescribeCycle(const Job& job, const WaitGraph& graph, const Ranks& cycle);

}  // namespace stepwatch
