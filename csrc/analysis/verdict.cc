#include "analysis/verdict.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "analysis/ending.h"
#include "analysis/fates.h"
#include "analysis/hangs.h"
#include "analysis/histories.h"
#include "analysis/lost_nodes.h"
#include "analysis/numerics.h"
#include "analysis/orders.h"
#include "analysis/saves.h"
#include "analysis/speed/speed.h"
#include "analysis/speed/time_budget.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

using Reason = Teardown::Reason;

template <class Predicate>
Ranks RanksWhere(const Job& job, Predicate predicate) {
  Ranks ranks;
  for (const Digest* rank : job.by_rank) {
    if (rank != nullptr && predicate(*rank)) ranks.push_back(rank->identity.rank);
  }
  return ranks;
}

std::string IdOf(const Finding& finding) {
  std::string id = finding.kind;
  if (!finding.ranks.empty()) absl::StrAppend(&id, "-", finding.ranks.front());
  if (finding.ranks.size() > 1) absl::StrAppend(&id, "+", finding.ranks.size() - 1);
  if (finding.step) absl::StrAppend(&id, "-step", *finding.step);
  return id;
}

void AddNotes(const Job& job, std::vector<std::string>& notes) {
  const auto note = [&](const char* before, const Ranks& ranks, const char* after) {
    if (!ranks.empty()) notes.push_back(absl::StrCat(before, RankList(ranks), after));
  };
  const auto ended_for = [&](Reason reason) {
    return RanksWhere(
        job, [&](const Digest& rank) { return rank.teardown && rank.teardown->reason == reason; });
  };
  note("stepwatch ended ", ended_for(Reason::kDeadlock), ": the job could never have gone on.");
  note("stepwatch ended ", ended_for(Reason::kHangTimeout), ": --hang-timeout had passed.");
  note("stepwatch ended ", ended_for(Reason::kStartupTimeout), ": --startup-timeout had passed.");

  Ranks missing;
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    if (job.Find(rank) == nullptr) missing.push_back(rank);
  }
  note("There is no record of ", missing,
       ". If other nodes wrote elsewhere, pass their folders too.");
  note("The record does not show the end of ",
       RanksWhere(
           job,
           [](const Digest& rank) { return !rank.exit && rank.left_ns == 0 && !rank.teardown; }),
       ": the job is still running, or its monitor was killed.");
  note("Some events were lost for ",
       RanksWhere(job, [](const Digest& rank) { return rank.lost_events > 0; }),
       ": a file is damaged, the monitor fell behind, or the recording failed.");
  note("No step was seen on ", RanksWhere(job, [](const Digest& rank) { return rank.steps == 0; }),
       ". Steps come from a torch.optim optimizer, or from stepwatch.step.");
  note("Operations in CUDA graphs, or beyond the device event pool, were not followed on ",
       RanksWhere(job,
                  [](const Digest& rank) {
                    return std::ranges::any_of(rank.groups, &GroupState::has_unseen_work);
                  }),
       ".");
  note("Waits were not followed in groups whose members are unknown, on ",
       RanksWhere(job,
                  [](const Digest& rank) {
                    return std::ranges::any_of(rank.groups, [](const GroupState& group) {
                      return group.group.members.runs.empty() && !group.operations.empty();
                    });
                  }),
       ".");
}

// Sorted, and each once.
void AddName(std::vector<std::string>& names, const std::string& name) {
  const auto place = std::ranges::lower_bound(names, name);
  if (!name.empty() && (place == names.end() || *place != name)) names.insert(place, name);
}

void AddSchedulersNames(const Job& job, Finding& finding) {
  const auto any = std::ranges::find_if(job.by_rank, [](const Digest* rank) { return rank; });
  if (any != job.by_rank.end()) finding.job_id = (*any)->identity.origin.job;
  for (const int32_t number : finding.ranks) {
    if (const Digest* rank = job.Find(number)) {
      AddName(finding.hosts, rank->identity.host);
      AddName(finding.pods, rank->identity.origin.pod);
    }
  }
}

// Why the job is silent, failing or being stopped, if it is.
void AddTroubles(const Job& whole, Verdict& verdict) {
  const Outage outage(whole);
  const Job& job = outage.rest();
  const Silence silence = MeasureSilence(job);
  std::vector<Fate> fates = JudgeFates(job, silence);
  const auto has_fate = [&](Fate fate) { return std::ranges::count(fates, fate) > 0; };
  const bool has_failure =
      !RanksWhere(job, [](const Digest& rank) { return rank.failed_ns != 0; }).empty();
  const bool being_stopped =
      !RanksWhere(job, [](const Digest& rank) { return rank.teardown.has_value(); }).empty();
  const bool is_over = RanksWhere(job, [](const Digest& rank) { return !rank.exit; }).empty();
  const bool is_failing = has_failure || being_stopped || has_fate(Fate::kDied) ||
                          has_fate(Fate::kStopped) || has_fate(Fate::kTimedOut);
  verdict.is_troubled = is_failing || silence.past_limit() || job.launchers != Launchers::kWatching;
  verdict.is_nearly_silent = 2 * silence.quiet_ns >= silence.limit_ns;
  if (!verdict.is_troubled) return;

  Hangs hangs = FindHangs(job, silence, std::move(fates));
  verdict.end = ReasonToEnd(job, silence, hangs);
  verdict.findings = std::move(hangs.findings);
  if (is_failing || !verdict.findings.empty()) outage.Explain(verdict.findings);
  for (Finding& finding : verdict.findings) {
    finding.id = IdOf(finding);
    finding.cost = 1;
    finding.critical |= verdict.end || hangs.timed_out || being_stopped || is_over;
    if (verdict.checkpoint) {
      absl::StrAppend(&finding.advice, " Last committed checkpoint: step ",
                      verdict.checkpoint->step, ".");
    }
  }
}

}  // namespace

Verdict Judge(const Job& job, Scope scope) {
  return Judge(job, scope, JudgeSpeed(job, scope == Scope::kPresent));
}

Verdict Judge(const Job& job, Scope scope, Verdict of_speed) {
  Verdict verdict = std::move(of_speed);
  std::vector<Finding> slownesses = std::exchange(verdict.findings, {});
  verdict.checkpoint = LastCommit(job);
  AddTroubles(job, verdict);
  // A skipped or extra collective pairs the later ones wrongly, and has been told of already.
  if (std::ranges::count(verdict.findings, "collective_mismatch", &Finding::kind) == 0) {
    std::optional<Finding> silent = FindSilentMismatch(job);
    if (!silent) silent = FindSilentReordering(job);
    if (silent) verdict.findings.push_back(std::move(*silent));
  }
  std::ranges::move(FindNumerics(job, scope == Scope::kPresent),
                    std::back_inserter(verdict.findings));
  std::ranges::move(slownesses, std::back_inserter(verdict.findings));
  if (std::optional<Finding> stall = FindCheckpointStall(job)) {
    verdict.findings.push_back(std::move(*stall));
  }
  for (Finding& finding : verdict.findings) AddSchedulersNames(job, finding);
  if (scope == Scope::kWholeRun) {
    AddNotes(job, verdict.notes);
    verdict.time = SplitWallTime(job, verdict);
  }
  return verdict;
}

}  // namespace stepwatch
