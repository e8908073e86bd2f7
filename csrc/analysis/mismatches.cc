#include "analysis/mismatches.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr int64_t kAnyStep = std::numeric_limits<int64_t>::min();
constexpr size_t kMostLines = 6;
constexpr char kUndecided[] = "no majority and no change of habit shows which side is wrong";

Ranks Without(Ranks all, Ranks some) {
  std::ranges::sort(some);
  std::erase_if(all, [&](int32_t rank) { return std::ranges::binary_search(some, rank); });
  return all;
}

// The first step in which some of `ranks`, and not all, broke their habit in one of `groups`.
struct LoneDeparture {
  Ranks ranks;
  const Departure* departure = nullptr;  // of the first of them
};

LoneDeparture FindLoneDeparture(const Job& job, const Ranks& ranks,
                                const std::set<uint64_t>& groups, int64_t since_step) {
  std::map<int64_t, LoneDeparture> by_step;
  for (const int32_t rank : ranks) {
    const Digest& digest = *job.Find(rank);
    const auto concerns = [&](const Call& call) {
      const GroupState* group = ById(digest.groups, call.group);
      return group != nullptr && groups.contains(group->group.key);
    };
    for (const Departure& departure : digest.departures) {
      if (departure.step < since_step) continue;
      if (!concerns(departure.expected) && !concerns(departure.actual)) continue;
      LoneDeparture& lone = by_step[departure.step];
      if (lone.ranks.empty()) lone.departure = &departure;
      if (lone.ranks.empty() || lone.ranks.back() != rank) lone.ranks.push_back(rank);
    }
  }
  for (auto& [step, lone] : by_step) {
    if (lone.ranks.size() < ranks.size()) return std::move(lone);
  }
  return {};
}

// While the members' latest collectives pair up step by step, older departures did no harm.
int64_t InStepSince(const Meeting& meeting) {
  const Arrival& first = meeting.present.front();
  if (IsPointToPoint(first.operation->op)) return kAnyStep;
  std::map<uint32_t, int64_t> step_by_seq;
  int64_t since = first.operation->step;
  for (const Arrival& arrival : meeting.present) {
    for (const Operation& operation : arrival.group->operations) {
      if (IsPointToPoint(operation.op) || operation.seq > first.operation->seq) continue;
      if (step_by_seq.emplace(operation.seq, operation.step).first->second != operation.step) {
        return kAnyStep;
      }
      since = std::min(since, operation.step);
    }
  }
  return since;
}

std::string DescribeCall(const Digest& rank, const Call& call) {
  if (call == Call{}) return "the end of the step";
  return absl::StrCat(std::string(OpName(call.op)), SiteSuffix(rank, call.site));
}

void CiteIfCulprits(Finding& finding, const Job& job, const LoneDeparture& lone) {
  if (lone.ranks.empty() || std::ranges::count(finding.ranks, lone.ranks.front()) == 0) return;
  CiteDeparture(finding, *job.Find(lone.ranks.front()), *lone.departure);
}

Finding Mismatch(const Job& job, std::string cause, Ranks culprits, const Arrival& where) {
  std::ranges::sort(culprits);
  Finding finding{.kind = "collective_mismatch",
                  .ranks = std::move(culprits),
                  .step = where.operation->step,
                  .cause = std::move(cause)};
  const Digest& rank = *job.Find(where.rank);
  Locate(finding, rank, SiteStack(rank, where.operation->site));
  return finding;
}

// Whether the rank has run just this, from this line, before.
bool IsFamiliar(const Arrival& arrival) {
  const Operation& now = *arrival.operation;
  return std::ranges::any_of(arrival.group->operations, [&](const Operation& before) {
    return before.enqueued_ns < now.enqueued_ns && before.site == now.site &&
           TermsOf(before) == TermsOf(now);
  });
}

std::string WhatDiffers(const Operation& a, const Operation& b) {
  if (a.op != b.op && !IsPointToPoint(a.op)) return "operation";
  if (a.dtype != b.dtype) return "dtype";
  return a.bytes != b.bytes ? "size" : "root";
}

std::string ArrivalLine(const Job& job, const std::vector<Arrival>& side, const std::string& what) {
  const Arrival& first = side.front();
  return absl::StrCat(RankList(RanksOf(side)), ": ", what, " in step ", first.operation->step,
                      SiteSuffix(*job.Find(first.rank), first.operation->site));
}

}  // namespace

void CiteDeparture(Finding& finding, const Digest& rank, const Departure& departure) {
  const bool skipped = departure.skipped != 0;
  const std::string actual = DescribeCall(rank, departure.actual);
  const std::string expected = DescribeCall(rank, departure.expected);
  finding.evidence.insert(
      finding.evidence.begin(),
      absl::StrCat(
          "in step ", departure.step, ", rank ", rank.identity.rank,
          skipped ? absl::StrCat(" went on to ", actual, " without the ", expected,
                                 " that its earlier steps ran first")
                  : absl::StrCat(" ran ", actual, " where its earlier steps came to ", expected)));
  finding.step = departure.step;
  const uint32_t site = skipped ? departure.expected.site : departure.actual.site;
  if (site == 0) return;
  Locate(finding, rank, SiteStack(rank, site));
  if (skipped) finding.at += ", the call that it skipped";
}

Finding DescribeDisagreement(const Job& job, const Meeting& meeting) {
  std::map<Terms, std::vector<Arrival>> by_terms;
  for (const Arrival& arrival : meeting.present) {
    by_terms[TermsOf(*arrival.operation)].push_back(arrival);
  }
  std::vector<std::vector<Arrival>> sides;
  for (auto& [terms, side] : by_terms) sides.push_back(std::move(side));
  std::ranges::stable_sort(sides, std::greater(), &std::vector<Arrival>::size);

  const Ranks everyone = RanksOf(meeting.present);
  const LoneDeparture lone =
      FindLoneDeparture(job, everyone, {meeting.group().key}, InStepSince(meeting));
  Ranks culprits = lone.ranks;
  if (sides[0].size() > sides[1].size()) {
    culprits = Without(everyone, RanksOf(sides[0]));
  } else if (culprits.empty()) {
    for (const Arrival& arrival : meeting.present) {
      if (!IsFamiliar(arrival)) culprits.push_back(arrival.rank);
    }
  }
  const bool undecided = culprits.empty() || culprits.size() == everyone.size();
  if (undecided) culprits = everyone;

  const Arrival& first = *std::ranges::find(meeting.present, culprits.front(), &Arrival::rank);
  const Operation& ours = *first.operation;
  const Operation& theirs =
      *sides[std::ranges::count(sides[0], first.rank, &Arrival::rank)].front().operation;
  Finding finding = Mismatch(job, WhatDiffers(ours, theirs), culprits, first);
  finding.summary =
      undecided
          ? absl::StrCat(RanksWithHosts(job, culprits), " disagree in group ", meeting.group().name,
                         ": ", Signature(ours), " against ", Signature(theirs))
          : absl::StrCat(RanksWithHosts(job, culprits), " ran ", Signature(ours), " in group ",
                         meeting.group().name, " where ", RankList(Without(everyone, culprits)),
                         " ran ", Signature(theirs));
  for (size_t i = 0; i < sides.size() && i < kMostLines; ++i) {
    const Operation& operation = *sides[i].front().operation;
    finding.evidence.push_back(
        ArrivalLine(job, sides[i], absl::StrCat("#", operation.seq, " is ", Signature(operation))));
  }
  if (undecided) finding.evidence.emplace_back(kUndecided);
  CiteIfCulprits(finding, job, lone);
  // A new call on one side looks the same as the other side leaving it out.
  const bool outvoted = sides[0].size() > sides[1].size();
  if (!undecided && !lone.ranks.empty() && lone.departure->skipped == 0 &&
      (!outvoted || lone.ranks != culprits)) {
    finding.suspects = Without(everyone, culprits);
    finding.evidence.push_back(
        absl::StrCat("the call on ", RankList(lone.ranks), " in step ", lone.departure->step,
                     " is new: if it was meant ", outvoted ? "for no rank" : "for all ranks",
                     ", the fault lies with ", RankList(finding.suspects), " instead"));
  }
  finding.advice =
      finding.cause == "operation" || !lone.ranks.empty()
          ? "make every member run the same collectives in the same order: look for a branch on "
            "the rank or on the data near that line, and for uneven numbers of batches."
          : "pass the same shape, type and root on every member; pad where the data differs.";
  return finding;
}

Finding DescribeUnevenEnd(const Job& job, const Meeting& meeting) {
  const Arrival& waiter = meeting.waiting.front();
  const Ranks stayed = RanksOf(meeting.present);
  Ranks everyone = stayed;
  everyone.insert(everyone.end(), meeting.gone.begin(), meeting.gone.end());
  const LoneDeparture lone = FindLoneDeparture(job, everyone, {meeting.group().key}, kAnyStep);
  // Members that were stopped on their way here count with those that stayed.
  const int64_t members =
      IsPointToPoint(meeting.operation().op) ? 2 : meeting.group().members.size();
  const int64_t surplus = 2 * std::ssize(meeting.gone) - members;
  const bool stayers_departed = !lone.ranks.empty() && Without(lone.ranks, stayed).empty();
  const bool blame_stayers = surplus > 0 || (surplus == 0 && stayers_departed);

  Finding finding = Mismatch(job, blame_stayers ? "ran_on" : "left_early",
                             blame_stayers ? stayed : meeting.gone, waiter);
  const std::string operation = Describe(meeting.group(), meeting.operation());
  finding.summary = blame_stayers ? absl::StrCat(RanksWithHosts(job, stayed), " ran ", operation,
                                                 " after ", RankList(meeting.gone), " had finished")
                                  : absl::StrCat(RanksWithHosts(job, meeting.gone),
                                                 " finished without joining ", operation);
  finding.evidence.push_back(ArrivalLine(job, meeting.waiting, "entered " + operation));
  const Digest& left = *job.Find(meeting.gone.front());
  finding.evidence.push_back(absl::StrCat(RankList(meeting.gone), ": finished after ", left.steps,
                                          " steps; last recorded call",
                                          SiteSuffix(left, left.last_site)));
  if (!blame_stayers && finding.location) finding.at += ", where the others wait";
  CiteIfCulprits(finding, job, lone);
  finding.advice =
      "look for a collective, a backward pass or an exit on some ranks only; for uneven numbers of "
      "batches, use DDP's join().";
  return finding;
}

Finding DescribeCycle(const Job& job, const WaitGraph& graph, const Ranks& cycle) {
  std::map<size_t, std::vector<Arrival>> by_meeting;
  std::set<uint64_t> groups;
  int64_t first_step = std::numeric_limits<int64_t>::max();
  Ranks receivers;
  for (const int32_t rank : cycle) {
    for (const Wait& wait : graph.WaitsOf(rank)) {
      const Meeting& meeting = graph.meetings()[wait.meeting];
      if (meeting.holding_up.empty()) continue;
      by_meeting[wait.meeting].push_back(*std::ranges::find(meeting.waiting, rank, &Arrival::rank));
      groups.insert(meeting.group().key);
      first_step = std::min(first_step, wait.operation->step);
      if (wait.operation->op == Op::kRecv) receivers.push_back(rank);
    }
  }
  const LoneDeparture lone = FindLoneDeparture(job, cycle, groups, first_step - 1);
  Ranks culprits = 2 * lone.ranks.size() <= cycle.size() ? lone.ranks : Without(cycle, lone.ranks);
  // Failing that, the sender of a message that never came; and failing that, the minority.
  if (culprits.empty() && !receivers.empty()) culprits = Without(cycle, receivers);
  for (const auto& [index, side] : by_meeting) {
    if (culprits.empty() && 2 * side.size() > cycle.size()) {
      culprits = Without(cycle, RanksOf(side));
    }
  }
  const bool undecided = culprits.empty();
  if (undecided) culprits = cycle;

  const Wait& wait = graph.WaitsOf(culprits.front()).front();
  const Arrival& first =
      *std::ranges::find(graph.meetings()[wait.meeting].waiting, culprits.front(), &Arrival::rank);
  Finding finding = Mismatch(job, "cycle", culprits, first);
  finding.summary = undecided ? RanksWithHosts(job, cycle) + " wait for each other"
                              : absl::StrCat(RanksWithHosts(job, culprits), " went to ",
                                             Describe(first.group->group, *first.operation),
                                             ", so ", RankList(cycle), " wait for each other");
  for (const auto& [index, side] : by_meeting) {
    if (finding.evidence.size() == kMostLines) break;
    const Meeting& meeting = graph.meetings()[index];
    finding.evidence.push_back(
        absl::StrCat(ArrivalLine(job, side, Describe(meeting.group(), *side.front().operation)),
                     ", waiting for ", RankList(meeting.holding_up)));
  }
  if (undecided) finding.evidence.emplace_back(kUndecided);
  CiteIfCulprits(finding, job, lone);
  finding.waiting = graph.DescribeWaiters(cycle);
  finding.advice =
      "run these operations in the same order on all of them, with a send for each receive; where "
      "two ranks exchange messages, one must receive first, or both use batch_isend_irecv.";
  return finding;
}

}  // namespace stepwatch
