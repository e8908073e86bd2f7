#include "analysis/speed/speed.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "analysis/speed/bottlenecks.h"
#include "analysis/speed/costs.h"
#include "analysis/speed/imbalance.h"
#include "analysis/speed/places.h"
#include "analysis/speed/slowdowns.h"
#include "analysis/speed/spikes.h"
#include "analysis/speed/stragglers.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr size_t kPresentSteps = 256;

using Findings = std::vector<Finding>;

// In this order, since each takes its fault out of the table.
Findings FindSteadyLosses(StepTable& table, Rows rows, const Transfers& transfers,
                          const Spikes& spikes) {
  Findings findings;
  const auto add = [&](std::optional<Finding> finding) {
    if (finding) findings.push_back(std::move(*finding));
  };
  add(FindStarvation(table, rows));
  add(FindCollections(table, rows));
  add(FindUnevenSteps(table, rows, transfers));
  add(FindHeavyStage(table, rows));
  add(FindExposedTransfers(table, rows, transfers));
  add(spikes.Find(rows));
  return findings;
}

// A rise and the steady loss that it led to are one finding.
void AddRise(Finding rise, bool is_ongoing, Findings& steady) {
  const auto same = std::ranges::find(steady, rise.id, &Finding::id);
  if (same != steady.end()) {
    if (!is_ongoing) return;
    if (same->cause == "link") {
      same->step = rise.step;
      return;
    }
    // A cure would win back all of it, and not only what is new.
    if (rise.kind == "slowdown") rise.cost = same->cost;
    *same = std::move(rise);
    return;
  }
  for (Finding& finding : steady) {
    const bool could_explain =
        finding.kind == "imbalance" || (rise.cause == "waiting" && finding.kind == "slowdown");
    const bool is_uneven =
        rise.cause == "waiting" || rise.cause == finding.cause || finding.cause == "stage";
    if (is_ongoing && could_explain && is_uneven && 3 * *finding.cost > *rise.cost) {
      finding.step = rise.step;
      finding.evidence.push_back("steps have been slower since: " + rise.evidence.front());
      return;
    }
  }
  steady.push_back(std::move(rise));
}

void AddProfile(const StepTable& table, const Levels& levels, const Transfers& transfers,
                const Spikes& spikes, Verdict& verdict) {
  verdict.transfers = transfers.Summarise();
  const Columns& first_role = table.roles.front().columns;
  const Digest& rank = *table.columns[first_role[first_role.size() / 2]].digest;
  verdict.profile = {table.rows.front().number,
                     table.rows.back().number,
                     PartsOf(table, table.EvenSample(), transfers),
                     levels.Error(table.rows.size()),
                     spikes.Longest(),
                     PlacesOf(rank, Period::kWholeRun)};
}

void AddLossesOfTheJob(StepTable& table, bool only_ongoing, Verdict& verdict) {
  const Transfers transfers(table);
  const Levels levels = LevelsOf(table);
  const Spikes spikes(table);
  if (!only_ongoing && table.job != nullptr) AddProfile(table, levels, transfers, spikes, verdict);
  if (table.rows.size() < kFewestStepsOfAState) return;

  const double least = LeastSlowdown(table.threshold);
  const std::optional<Rise> rise = levels.FindRise(least, only_ongoing);
  std::optional<Finding> slowdown = rise ? DescribeRise(table, *rise, transfers) : std::nullopt;

  const size_t end = table.rows.size();
  const Rows present{std::max(levels.LatestChange(least), end - std::min(end, kPresentSteps)), end};
  const bool looks_back = !only_ongoing && present != table.all();
  std::vector<float> uncured = looks_back ? table.own : std::vector<float>();
  Findings findings = FindSteadyLosses(table, present, transfers, spikes);
  if (slowdown) AddRise(std::move(*slowdown), IsOngoing(table, rise->after), findings);
  if (looks_back) {
    table.own = std::move(uncured);
    for (Finding& finding : FindSteadyLosses(table, table.all(), transfers, spikes)) {
      if (std::ranges::count(findings, finding.id, &Finding::id) == 0) {
        findings.push_back(std::move(finding));
      }
    }
  }
  std::ranges::stable_sort(findings, std::greater(), &Finding::cost);
  std::ranges::move(findings, std::back_inserter(verdict.findings));
}

Verdict Judge(StepTable& table, bool only_ongoing) {
  Verdict verdict;
  AddStragglers(table, only_ongoing, verdict);
  if (table.rows.size() >= kFewestStepsCompared) AddLossesOfTheJob(table, only_ongoing, verdict);
  for (Finding& finding : verdict.findings) AppendGain(finding);
  return verdict;
}

void AddNotes(const StepTable& table, Verdict& verdict) {
  Ranks alone;
  Ranks too_short;
  for (const RoleScores& role : verdict.roles) {
    for (const RankScore& score : role.ranks) {
      if (!score.z_score) (role.ranks.size() == 1 ? alone : too_short).push_back(score.rank);
    }
  }
  if (table.rows.size() < kFewestStepsCompared) {
    verdict.notes.push_back(absl::StrCat("Not enough data to judge speed: ", table.rows.size(),
                                         " steps were timed, and it takes ", kFewestStepsCompared,
                                         "."));
    return;
  }
  if (!alone.empty() && table.job->size() > 1) {
    verdict.notes.push_back(
        absl::StrCat("Speed compared only with the rank's own past for ", RankList(alone),
                     ": no other rank has the same role (see stepwatch.set_role)."));
  }
  if (!too_short.empty()) {
    verdict.notes.push_back(absl::StrCat("Not enough data to compare the speed of ",
                                         RankList(too_short), ": fewer than ", kFewestStepsCompared,
                                         " steps were timed."));
  }
  if (!table.sees_all_ranks) {
    verdict.notes.emplace_back(
        "Communication was not told apart from waiting, since some ranks have no timed step.");
  }
}

}  // namespace

Verdict JudgeSpeed(const Job& job, bool only_ongoing) {
  StepTable table = TableOf(job);
  Verdict verdict = Judge(table, only_ongoing);
  if (!only_ongoing) AddNotes(table, verdict);
  return verdict;
}

std::vector<Finding> JudgeOwnTimes(std::span<const double> own_seconds,
                                   const std::vector<std::string>& roles, double threshold) {
  StepTable table = TableOf(own_seconds, roles, threshold);
  Verdict verdict = Judge(table, false);
  const bool is_compared = std::ranges::any_of(
      verdict.roles, [](const RoleScores& role) { return role.cv.has_value(); });
  if (!is_compared && verdict.findings.empty()) {
    throw std::invalid_argument(
        absl::StrCat("not enough data: give at least ", kFewestStepsCompared,
                     " steps with finite, positive times for at least 2 ranks of one role"));
  }
  return std::move(verdict.findings);
}

}  // namespace stepwatch
