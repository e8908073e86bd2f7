#include "analysis/speed/spikes.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "analysis/speed/costs.h"
#include "analysis/speed/recurrence.h"
#include "analysis/speed/remedies.h"
#include "analysis/statistics.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr size_t kReach = 15;
constexpr double kLeastExcess = 0.5;
constexpr double kLeastSigmas = 6;
constexpr size_t kMostListed = 10;
constexpr size_t kMostCited = 5;

}  // namespace

Spikes::Spikes(const StepTable& table) : table_(table) {
  std::vector<float> excess = table.Series(&StepRow::seconds, table.all());
  usual_ = RunningMedian(excess, kReach);
  for (size_t row = 0; row < excess.size(); ++row) excess[row] = excess[row] / usual_[row] - 1;
  const double least = std::max(kLeastExcess, kLeastSigmas * MedianSigma(excess));
  for (size_t row = 0; row < excess.size(); ++row) {
    if (excess[row] >= least && IsAboveJitter(table, excess[row] * usual_[row])) {
      rows_.push_back(row);
    }
  }
  std::vector<int64_t> all;
  std::vector<int64_t> ordinals;
  for (const StepRow& row : table.rows) all.push_back(row.ordinal);
  for (const size_t row : rows_) ordinals.push_back(all[row]);
  for (const int64_t ordinal : OffSchedule(std::move(ordinals), all)) {
    unscheduled_.push_back(std::ranges::lower_bound(all, ordinal) - all.begin());
  }
}

std::vector<Spike> Spikes::Longest() const {
  std::vector<Spike> spikes;
  for (const size_t row : rows_) {
    spikes.push_back({table_.rows[row].number, table_.rows[row].seconds, usual_[row]});
  }
  std::ranges::stable_sort(spikes, std::greater(),
                           [](const Spike& spike) { return spike.seconds - spike.usual_seconds; });
  spikes.resize(std::min(spikes.size(), kMostListed));
  return spikes;
}

std::optional<Finding> Spikes::Find(Rows rows) const {
  std::map<uint32_t, size_t> patterns;
  std::vector<float> spreads;
  for (const StepRow& row : rows.Of(table_.rows)) {
    ++patterns[row.pattern];
    spreads.push_back(row.most_wait - row.least_wait);
  }
  const double usual_spread = Median(spreads);
  std::vector<int64_t> ordinals;
  std::vector<float> savings(rows.size());
  std::vector<int64_t> numbers;
  std::vector<float> lengths;
  double in_transfers = 0;
  for (const size_t index : unscheduled_) {
    if (index < rows.begin || index >= rows.end) continue;
    const StepRow& row = table_.rows[index];
    const float excess = row.seconds - usual_[index];
    // Evaluation shows by its phase or its collectives; the rest have findings of their own.
    const float uneven = spreads[index - rows.begin] - static_cast<float>(usual_spread);
    const float known =
        std::max({row.most_in_new_phases, row.most_data, row.most_gc, row.explained, uneven});
    if (2 * known > excess || 2 * patterns[row.pattern] < rows.size()) continue;
    savings[index - rows.begin] = excess;
    ordinals.push_back(row.ordinal);
    numbers.push_back(row.number);
    lengths.push_back(excess);
    in_transfers += 2 * row.least_wait > row.seconds;
  }
  const auto [episodes, period] = RecurrenceOf(ordinals);
  const double cost = CostOf(table_, rows, savings);
  // What all ranks do on a schedule is the script's own work.
  if (episodes < kFewestEpisodes || period || !IsBeyondNoise(table_, rows, cost)) {
    return std::nullopt;
  }

  Finding finding = OfTheJob("slowdown", "spikes", cost);
  finding.step = numbers.front();
  finding.summary =
      absl::StrCat("now and then a step takes about ", Duration(Nanoseconds(Median(lengths))),
                   " longer, on all ranks at once");
  finding.evidence.push_back(absl::StrCat(
      numbers.size(), " of the ", rows.size(), " timed among ", StepSpan(table_, rows),
      "; the latest are ",
      absl::StrJoin(std::span(numbers).last(std::min(numbers.size(), kMostCited)), ", ")));
  finding.advice = 2 * in_transfers > static_cast<double>(numbers.size())
                       ? "the time goes in collectives: check the network, or a rank on a node "
                         "that this record lacks."
                       : "look for recompilation (TORCH_LOGS=recompiles) and for storage that all "
                         "ranks share. If it is "
                         "meant, as evaluation is, put it in stepwatch.phase.";
  return finding;
}

}  // namespace stepwatch
