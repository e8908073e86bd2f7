#include "analysis/speed/imbalance.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "analysis/speed/costs.h"
#include "analysis/speed/places.h"
#include "analysis/speed/recurrence.h"
#include "analysis/speed/remedies.h"
#include "analysis/statistics.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr size_t kMembersSampled = 63;
constexpr double kShareOfOnePauser = 0.75;
// A pause is far more than the ranks' usual scatter.
constexpr double kScattersInAPause = 6;
constexpr double kLockstepTolerance = 0.1;

// By role, then by row.
using RoleSeries = std::vector<std::vector<float>>;

template <class Statistic>
RoleSeries OverMembers(const StepTable& table, Rows rows, size_t most, Statistic statistic) {
  RoleSeries series;
  std::vector<float> known;
  for (const RoleMembers& role : table.roles) {
    const std::vector<size_t> members = SampleOf(role.columns.size(), most);
    std::vector<float>& values = series.emplace_back();
    for (size_t row = rows.begin; row < rows.end; ++row) {
      known.clear();
      for (const size_t member : members) {
        if (const float own = table.Own(role.columns[member])[row]; own > 0) known.push_back(own);
      }
      values.push_back(known.empty() ? 0 : static_cast<float>(statistic(known)));
    }
  }
  return series;
}

double PlainMean(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Nothing is gained where nobody waited.
std::vector<float> GainInWaiting(const StepTable& table, Rows rows, const Cure& cure,
                                 bool is_balanced = false) {
  std::vector<float> savings = Savings(table, rows, cure, is_balanced);
  for (size_t i = 0; i < rows.size(); ++i) {
    const StepRow& row = table.rows[rows.begin + i];
    savings[i] = std::min(savings[i], std::max(row.most_wait - row.least_wait, 0.0F));
  }
  return savings;
}

// The steps in which some rank stood far out, and which rank that was.
struct Pauses {
  std::vector<size_t> rows;  // counted from the first of those in question
  std::vector<size_t> columns;
  std::vector<float> seconds;
};

Pauses FindPauses(const StepTable& table, Rows rows, const RoleSeries& usual) {
  std::vector<float> most(rows.size());
  std::vector<size_t> slowest(rows.size());
  for (size_t column = 0; column < table.columns.size(); ++column) {
    const std::span<const float> own = rows.Of(table.Own(column));
    const std::vector<float>& of_role = usual[table.columns[column].role];
    for (size_t i = 0; i < rows.size(); ++i) {
      if (own[i] - of_role[i] > most[i]) {
        std::tie(most[i], slowest[i]) = std::pair(own[i] - of_role[i], column);
      }
    }
  }
  // From each rank's own steps: of two ranks that take turns to pause, one is always far out.
  std::vector<float> scatters;
  for (const size_t column : SampleOf(table.columns.size(), kMembersSampled)) {
    const std::span<const float> own = rows.Of(table.Own(column));
    scatters.push_back(static_cast<float>(Quantile(own, 0.45) - Quantile(own, 0.1)));
  }
  const double least = std::max(kScattersInAPause * Median(scatters),
                                kLeastCost * Median(table.Series(&StepRow::seconds, rows)));
  Pauses pauses;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (most[i] < least) continue;
    pauses.rows.push_back(i);
    pauses.columns.push_back(slowest[i]);
    pauses.seconds.push_back(most[i]);
  }
  return pauses;
}

// The rank that has most of the pauses' time, or else the ranks of the host that has; or none.
Columns LonePausers(const StepTable& table, const Pauses& pauses) {
  const double cap = Quantile(pauses.seconds, 0.8);
  const auto holders = [&](auto key_of) {
    std::map<decltype(key_of(0)), double> totals;
    double sum = 0;
    for (size_t i = 0; i < pauses.rows.size(); ++i) {
      totals[key_of(pauses.columns[i])] += std::min<double>(pauses.seconds[i], cap);
      sum += std::min<double>(pauses.seconds[i], cap);
    }
    const auto& [key, most] =
        *std::ranges::max_element(totals, {}, [](const auto& entry) { return entry.second; });
    Columns columns;
    for (size_t column = 0; most >= kShareOfOnePauser * sum && column < table.columns.size();
         ++column) {
      if (key_of(column) == key) columns.push_back(column);
    }
    return 2 * columns.size() <= table.columns.size() ? columns : Columns();
  };
  Columns rank = holders([](size_t column) { return column; });
  if (!rank.empty() || table.job == nullptr) return rank;
  return holders(
      [&](size_t column) { return std::string_view(table.columns[column].digest->identity.host); });
}

std::optional<Finding> DescribeOccasional(const StepTable& table, Rows rows, const Pauses& pauses,
                                          const Columns& columns, double cost) {
  std::vector<int64_t> ordinals;
  std::vector<float> seconds;
  for (size_t i = 0; i < pauses.rows.size(); ++i) {
    if (!std::ranges::binary_search(columns, pauses.columns[i])) continue;
    ordinals.push_back(table.rows[rows.begin + pauses.rows[i]].ordinal);
    seconds.push_back(pauses.seconds[i]);
  }
  const auto [episodes, period] = RecurrenceOf(ordinals);
  // Nearly every step is a straggler in the making.
  if (episodes < kFewestEpisodes || 5 * ordinals.size() > 3 * rows.size() ||
      !(period ? Matters(table, rows, cost, kLeastCost) : IsBeyondNoise(table, rows, cost))) {
    return std::nullopt;
  }
  Finding finding = OfTheJob("imbalance", "occasional", cost);
  finding.busiest = table.RanksOf(columns);
  finding.summary = absl::StrCat(
      table.job != nullptr ? RanksWithHosts(*table.job, finding.busiest)
                           : RankList(finding.busiest),
      columns.size() == 1 ? " takes " : " take ", Duration(Nanoseconds(Median(seconds))),
      " longer ", period ? absl::StrCat("every ", *period, " steps") : "now and then",
      ", while the others wait");
  finding.evidence.push_back(absl::StrCat("it stood out in ", ordinals.size(), " of the ",
                                          rows.size(), " timed among ", StepSpan(table, rows)));
  finding.advice =
      period ? "move that work to a background thread or another process, or do it less often."
             : "move that work off the training thread; if the script does nothing special "
               "there, check that rank's storage and host.";
  const Columns& members = table.roles[table.columns[columns[0]].role].columns;
  const auto other = std::ranges::find_if(
      members, [&](size_t column) { return !std::ranges::binary_search(columns, column); });
  if (const Digest* rank = table.columns[columns[0]].digest;
      rank != nullptr && other != members.end()) {
    const Digest& peer = *table.columns[*other].digest;
    LocateExcess(finding, *rank, PlacesOf(*rank, Period::kWholeRun),
                 PlacesOf(peer, Period::kWholeRun));
  }
  return finding;
}

Finding DescribeRotating(const StepTable& table, Rows rows, const Pauses& pauses, double cost) {
  Finding finding = OfTheJob("imbalance", "pauses", cost);
  finding.summary =
      absl::StrCat("one rank after another pauses for about ",
                   Duration(Nanoseconds(Median(pauses.seconds))), ", and all wait for it");
  finding.evidence.push_back(absl::StrCat("some rank stood out in ", pauses.rows.size(), " of the ",
                                          rows.size(), " timed among ", StepSpan(table, rows)));
  finding.advice =
      "look for what each rank does now and then: an unusually long batch, a recompilation, the "
      "allocator freeing its cache, logging. Do it in the same step on all ranks.";
  return finding;
}

// Whether no one rank is the slowest of its role nearly always.
bool SlowestChanges(const StepTable& table, Rows rows, const RoleSeries& means,
                    double lost_seconds) {
  std::vector<double> leads;
  for (size_t column = 0; column < table.columns.size(); ++column) {
    const std::span<const float> own = rows.Of(table.Own(column));
    const std::vector<float>& mean = means[table.columns[column].role];
    float lead = 0;
    for (size_t i = 0; i < rows.size(); ++i) lead += own[i] > 0 ? own[i] - mean[i] : 0;
    leads.push_back(lead / static_cast<double>(rows.size()));
  }
  return std::ranges::max(leads) < 0.6 * lost_seconds;
}

}  // namespace

std::optional<Finding> FindUnevenSteps(const StepTable& table, Rows rows,
                                       const Transfers& transfers) {
  const double seconds = MeanOf(table.At(rows), &StepRow::seconds);
  const double last_waited = MeanOf(table.At(rows), &StepRow::least_wait);
  // Where ranks take turns at being late within a step, their own times can be equal.
  const double within_steps =
      table.pipelines.size() < table.columns.size()
          ? 0
          : std::max(last_waited - transfers.ExposedSeconds(table.At(rows)) -
                         QueuedInTransfers(table, rows),
                     0.0);
  const double most_waited = MeanOf(table.At(rows), &StepRow::most_wait);
  if (most_waited - last_waited + within_steps < kLeastCost * seconds) return std::nullopt;

  const RoleSeries usual = OverMembers(table, rows, kMembersSampled, LowerMedian);
  const Cure without_pauses = [&](size_t column, std::span<float> own) {
    const std::vector<float>& of_role = usual[table.columns[column].role];
    for (size_t i = 0; i < own.size(); ++i) own[i] = std::min(own[i], of_role[i]);
  };
  const std::vector<float> savings = GainInWaiting(table, rows, without_pauses);
  if (CappedMean(savings) + within_steps < kLeastCost * seconds) return std::nullopt;

  const Pauses pauses = FindPauses(table, rows, usual);
  std::vector<float> in_pauses(rows.size());
  for (const size_t row : pauses.rows) in_pauses[row] = savings[row];
  if (2 * CappedMean(in_pauses) > CappedMean(savings) + within_steps) {
    const double cost = CostOf(table, rows, in_pauses);
    if (const Columns columns = LonePausers(table, pauses); !columns.empty()) {
      return DescribeOccasional(table, rows, pauses, columns, cost);
    }
    if (!IsBeyondNoise(table, rows, cost)) return std::nullopt;
    return DescribeRotating(table, rows, pauses, cost);
  }

  const RoleSeries means = OverMembers(table, rows, 16 * kMembersSampled, PlainMean);
  const Cure evened = [&](size_t column, std::span<float> own) {
    std::ranges::copy(means[table.columns[column].role], own.begin());
  };
  const double between_steps = CostOf(table, rows, GainInWaiting(table, rows, evened));
  const double cost = std::min(between_steps + within_steps / seconds, 1.0);
  if (!IsBeyondNoise(table, rows, cost)) return std::nullopt;
  const bool is_within = within_steps / seconds > between_steps;
  if (!is_within && !SlowestChanges(table, rows, means, between_steps * seconds)) {
    return std::nullopt;
  }
  Finding finding = OfTheJob("imbalance", "batches", cost);
  finding.summary =
      absl::StrCat("the slowest rank changes from ", is_within ? "one collective" : "one step",
                   " to the next, and all wait for it");
  finding.evidence.push_back(absl::StrCat(
      "over ", StepSpan(table, rows), ", a step takes ", Duration(Nanoseconds(seconds)),
      ", and with even work it would take ", Duration(Nanoseconds(seconds * (1 - cost)))));
  finding.advice =
      "give the ranks equal work in each step: pack or bucket sequences by length, or balance the "
      "routing to experts. No machine is at fault.";

  return finding;
}

std::optional<Finding> FindHeavyStage(const StepTable& table, Rows rows) {
  if (table.roles.size() < 2) return std::nullopt;
  const double seconds = Median(table.Series(&StepRow::seconds, rows));
  std::vector<double> loads;
  double even = 0;
  for (const std::vector<float>& of_role : OverMembers(table, rows, kMembersSampled, LowerMedian)) {
    const Columns& members = table.roles[loads.size()].columns;
    // Roles that step at paces of their own are not stages of one step.
    const double pace = table.job == nullptr
                            ? seconds
                            : Median(table.Part(members[0], &StepSummary::seconds, rows));
    loads.push_back(Median(of_role));
    if (!(loads.back() > 0) || std::abs(pace / seconds - 1) > kLockstepTolerance) {
      return std::nullopt;
    }
    even += loads.back() * static_cast<double>(members.size()) /
            static_cast<double>(table.columns.size());
  }
  const Cure evened = [&](size_t column, std::span<float> own) {
    const auto factor = static_cast<float>(even / loads[table.columns[column].role]);
    for (float& value : own) value *= factor;
  };
  const double cost = CostOf(table, rows, GainInWaiting(table, rows, evened, true));
  if (!Matters(table, rows, cost, kLeastCost)) return std::nullopt;

  const auto [lightest, heaviest] = std::ranges::minmax_element(loads);
  const RoleMembers& role = table.roles[heaviest - loads.begin()];
  Finding finding = OfTheJob("imbalance", "stage", cost);
  finding.busiest = table.RanksOf(role.columns);
  finding.summary = absl::StrFormat(
      "role \"%s\" (%s) has %.0f%% more work than the average, and the others wait for it",
      role.name, RankList(finding.busiest), 100 * (*heaviest / even - 1));
  finding.evidence.push_back(absl::StrCat("its own time is ", Duration(Nanoseconds(*heaviest)),
                                          " a step against ", Duration(Nanoseconds(*lightest)),
                                          " in role \"", table.roles[lightest - loads.begin()].name,
                                          "\", over ", StepSpan(table, rows)));
  finding.figures = {{"excess", *heaviest / even - 1}, {"own_seconds", *heaviest}};
  finding.advice =
      role.columns.size() > 1
          ? "move layers or other work away from it; the embedding and the loss count too."
          : "move layers or other work away from it. It has no peer, so if its work should be "
            "equal, compare its machine with `report --baseline` or stepwatch.set_role.";
  return finding;
}

}  // namespace stepwatch
