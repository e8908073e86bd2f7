#include "analysis/speed/bottlenecks.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "analysis/speed/costs.h"
#include "analysis/speed/places.h"
#include "analysis/speed/remedies.h"
#include "analysis/statistics.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr double kLeastExposedShare = 0.3;
constexpr double kShareOfOneRank = 0.75;

// One part of each rank's own time, read once.
class PartOfOwnTime {
 public:
  PartOfOwnTime(const StepTable& table, Rows rows, float StepSummary::* part)
      : steps_(rows.size()) {
    for (size_t column = 0; column < table.columns.size(); ++column) {
      std::vector<float> values = table.Part(column, part, rows);
      // A straggler's has been taken out already.
      if (table.columns[column].cured_part == part) std::ranges::fill(values, 0);
      values_.insert(values_.end(), values.begin(), values.end());
      means_.push_back(CappedMean(values));
    }
  }

  Cure Removal() const {
    return [this](size_t column, std::span<float> own) {
      for (size_t i = 0; i < steps_; ++i) own[i] -= values_[column * steps_ + i];
    };
  }
  const std::vector<double>& means() const { return means_; }
  size_t MostAffected() const { return std::ranges::max_element(means_) - means_.begin(); }

 private:
  size_t steps_;
  std::vector<float> values_;
  std::vector<double> means_;
};

bool CouldMatter(const StepTable& table, Rows rows, float StepRow::* most, double least) {
  // The stages of a pipeline can each add their own.
  const double stages =
      static_cast<double>(table.columns.size()) / static_cast<double>(table.pipelines.size());
  return Matters(table, rows, std::min(stages, 4.0) * CostOf(table, rows, table.Series(most, rows)),
                 least);
}

std::optional<Finding> FindSlowLink(const StepTable& table, Rows rows, const Transfers& transfers) {
  const std::optional<SlowTransfer> found = transfers.SlowestAmongItsLike(table.At(rows));
  if (!found) return std::nullopt;
  const auto& [usual, slow] = *found;
  const double seconds = MeanOf(table.At(rows), &StepRow::seconds);
  const double extra =
      std::min(slow.exposed * (1 - usual.durations->p50 / slow.durations->p50), seconds);
  if (!Matters(table, rows, (extra - QueuedInTransfers(table, rows)) / seconds, kLeastCost)) {
    return std::nullopt;
  }
  Finding finding = OfTheJob("comm_bound", "link", extra / seconds);
  finding.suspects = slow.members.List();
  finding.summary = absl::StrFormat(
      "transfers among %s take %.1f times as long as in groups like it",
      RanksWithHosts(*table.job, finding.suspects), slow.durations->p50 / usual.durations->p50);
  finding.evidence.push_back(
      absl::StrCat(DescribeFall(usual, slow), " among ", RankList(usual.members.List())));
  finding.advice =
      "check the links between those ranks, and whether that group alone spans nodes or switches.";
  return finding;
}

}  // namespace

std::optional<Finding> FindStarvation(StepTable& table, Rows rows) {
  if (!CouldMatter(table, rows, &StepRow::most_data, kLeastUnexplainedCost)) return std::nullopt;
  const PartOfOwnTime data(table, rows, &StepSummary::data);
  const size_t worst = data.MostAffected();
  const Columns& peers = table.roles[table.columns[worst].role].columns;
  double of_role = 0;
  for (const size_t column : peers) of_role += data.means()[column];
  // That is one rank's trouble, and is told of as such.
  if (peers.size() > 1 && data.means()[worst] > kShareOfOneRank * of_role) return std::nullopt;
  const double cost = CostOf(table, rows, Savings(table, rows, data.Removal()));
  if (!Matters(table, rows, cost, kLeastUnexplainedCost)) return std::nullopt;

  Finding finding = OfTheJob("slowdown", kDataCause.name, cost);
  finding.summary = "the loader cannot keep up with training";
  finding.evidence.push_back(absl::StrCat(
      "over ", StepSpan(table, rows), ", the ranks that load wait ",
      Duration(Nanoseconds(of_role / static_cast<double>(peers.size()))), " a step for data"));
  finding.advice = kDataCause.advice;
  LocatePhase(finding, *table.columns[worst].digest, "data");
  ApplyCure(table, rows, data.Removal());
  return finding;
}

std::optional<Finding> FindCollections(StepTable& table, Rows rows) {
  if (!CouldMatter(table, rows, &StepRow::most_gc, kLeastCost)) return std::nullopt;
  const PartOfOwnTime gc(table, rows, &StepSummary::gc);
  const std::vector<float> all = Savings(table, rows, gc.Removal());
  // Collecting together, the job would still pay what one rank does.
  const double together = std::accumulate(gc.means().begin(), gc.means().end(), 0.0) /
                          static_cast<double>(table.columns.size());
  const double cost = CostOf(table, rows, all);
  const double apart = cost * (1 - together / CappedMean(all));
  const bool rotates = 3 * apart > cost && Matters(table, rows, apart, kLeastCost);
  if (!rotates && !Matters(table, rows, cost, kLeastUnexplainedCost)) return std::nullopt;

  Finding finding =
      OfTheJob(rotates ? "imbalance" : "slowdown", kGcCause.name, rotates ? apart : cost);
  finding.summary = rotates ? "the ranks collect garbage in different steps, and all wait for each"
                            : "garbage collection holds up all ranks";
  finding.evidence.push_back(absl::StrCat(
      "over ", StepSpan(table, rows), ", a rank collects for ", Duration(Nanoseconds(together)),
      " a step on average, and the job loses ", Duration(Nanoseconds(CappedMean(all)))));
  finding.advice = kGcCause.advice;
  ApplyCure(table, rows, gc.Removal());
  return finding;
}

std::optional<Finding> FindExposedTransfers(const StepTable& table, Rows rows,
                                            const Transfers& transfers) {
  // The rank that came last may be one that is not seen.
  if (table.job == nullptr || !table.sees_all_ranks || table.columns.size() < 2) {
    return std::nullopt;
  }
  if (std::optional<Finding> link = FindSlowLink(table, rows, transfers)) return link;
  const double exposed = transfers.ExposedSeconds(table.At(rows));
  const double seconds = MeanOf(table.At(rows), &StepRow::seconds);
  const double cost = std::min(exposed / seconds, 1.0);
  if (!Matters(table, rows, cost - QueuedInTransfers(table, rows) / seconds, kLeastExposedShare)) {
    return std::nullopt;
  }

  Finding finding = OfTheJob("comm_bound", "exposed", cost);
  finding.summary =
      absl::StrFormat("collectives that no compute hides take %.0f%% of each step", 100 * cost);
  finding.evidence.push_back(
      absl::StrCat("over ", StepSpan(table, rows), ", ", Duration(Nanoseconds(exposed)), " of ",
                   Duration(Nanoseconds(seconds)), ", without the wait for late ranks"));
  if (const std::optional<Transfer> heaviest = transfers.Heaviest(table.At(rows))) {
    finding.evidence.push_back(absl::StrCat("most is in ", Describe(*heaviest), ", which takes ",
                                            DescribeSpeed(*heaviest)));
  }
  finding.figures = {{"exposed_seconds", exposed}};
  finding.advice =
      "if that bandwidth is below what the network should give, check NCCL's transport; else "
      "overlap the transfers, or compute more for each one (larger batches, gradient "
      "accumulation).";
  return finding;
}

}  // namespace stepwatch
