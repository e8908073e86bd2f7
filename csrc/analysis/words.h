// The phrases that findings are made of.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

// "rank 5", "ranks 0-3, 6-7"; shortened if long.
std::string RankList(Ranks ranks);
// "rank 5 (n1, cuda:5)"
std::string RanksWithHosts(const Job& job, const Ranks& ranks);
std::string Duration(int64_t nanoseconds);
std::string Bytes(double bytes);
std::string SignalName(int signal);
std::string_view OpName(Op op);
std::string_view DtypeName(uint8_t dtype);

// "all_reduce #9065 of group tp", "recv from rank 3 in group pp"
std::string Describe(const Group& group, const Operation& operation);
// "all_reduce of 4096 bytes of float32"
std::string Signature(const Operation& operation);

// The innermost frame of the user's own code, or failing that of a library built on torch.
std::optional<Frame> UserFrame(const Digest& rank, const Stack& stack);
const Stack& SiteStack(const Digest& rank, uint32_t site);
// "data.py:88 in read_shard"
std::string Place(const Frame& frame);
// " (train.py:131)", or nothing.
std::string SiteSuffix(const Digest& rank, uint32_t site);

// Ends the summary of a finding about speed with what a cure would gain.
void AppendGain(Finding& finding);

// Sets the finding's stack, location and `at`.
void Locate(Finding& finding, const Digest& rank, const Stack& stack);
// As Locate, where the last recorded call is all that is known.
void LocateByLastCall(Finding& finding, const Digest& rank);

}  // namespace stepwatch
