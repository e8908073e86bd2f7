#include "analysis/speed/step_table.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "analysis/speed/costs.h"
#include "analysis/speed/roles.h"
#include "analysis/statistics.h"

namespace stepwatch {
namespace {

constexpr size_t kRanksThatGiveRows = 8;
constexpr float kNoWait = std::numeric_limits<float>::infinity();

// Far beyond any real time in any unit, and safe to square.
bool IsValid(double seconds) { return seconds > 1e-15 && seconds < 1e15; }

// Calls `visit(row, summary)` for each of the rank's steps that has a row.
template <class Visit>
void ForEachStep(std::span<const StepRow> rows, const Digest& rank, Visit visit) {
  if (rows.empty()) return;
  size_t row = 0;
  auto first = rank.summaries.begin();
  if (first->ordinal < rows.front().ordinal) {
    first =
        std::ranges::lower_bound(rank.summaries, rows.front().ordinal, {}, &StepSummary::ordinal);
  }
  for (const StepSummary& step : std::span(first, rank.summaries.end())) {
    while (row < rows.size() && rows[row].ordinal < step.ordinal) ++row;
    if (row == rows.size()) return;
    if (rows[row].ordinal == step.ordinal) visit(row, step);
  }
}

std::vector<const Digest*> RanksThatGiveRows(const StepTable& table) {
  const std::vector<Column>& columns = table.columns;
  const auto steps = [](const Column& column) { return column.digest->steps; };
  const auto kept = [](const Column& column) {
    return std::pair(column.digest->thinning, column.digest->steps);
  };
  // A copy may hold far fewer steps than its original, and only those can be compared.
  if (table.job->has_copies) return {std::ranges::max(columns, {}, kept).digest};
  std::vector<const Digest*> ranks = {std::ranges::max(columns, {}, steps).digest};
  for (const size_t column : SampleOf(columns.size(), kRanksThatGiveRows)) {
    ranks.push_back(columns[column].digest);
  }
  return ranks;
}

// In a step that some node has not told of, the rank that came last may be missing.
void RuleOutUntoldSteps(const StepTable& table, std::vector<uint8_t>& is_unfit) {
  const auto node_of = [&](size_t column) -> const std::string& {
    return table.columns[column].digest->identity.origin.node;
  };
  std::vector<uint8_t> is_told(table.rows.size());
  for (size_t column = 0; column < table.columns.size(); ++column) {
    const std::span<const float> work = table.Own(column);
    for (size_t row = 0; row < work.size(); ++row) is_told[row] |= work[row] > 0;
    if (column + 1 < table.columns.size() && node_of(column + 1) == node_of(column)) continue;
    for (size_t row = 0; row < work.size(); ++row) {
      is_unfit[row] |= std::exchange(is_told[row], 0) == 0;
    }
  }
}

std::vector<StepRow> ChooseRows(const std::vector<const Digest*>& ranks) {
  using Step = std::pair<int64_t, int64_t>;
  std::vector<Step> steps;
  for (const Digest* rank : ranks) {
    const auto middle = std::ssize(steps);
    for (const StepSummary& step : rank->summaries) {
      const bool follows = std::ssize(steps) == middle || step.ordinal > steps.back().first;
      if (step.is_timed != 0 && follows) steps.emplace_back(step.ordinal, step.number);
    }
    std::ranges::inplace_merge(steps, steps.begin() + middle, {}, &Step::first);
    steps.erase(std::ranges::unique(steps, {}, &Step::first).begin(), steps.end());
  }
  std::vector<StepRow> rows;
  for (const auto& [ordinal, number] : steps) {
    rows.push_back({.ordinal = ordinal, .number = number, .least_wait = kNoWait});
  }
  return rows;
}

void AddTo(StepRow& row, const StepSummary& step) {
  row.pattern += step.pattern;
  row.seconds += step.seconds;
  row.waiting += step.waiting();
  row.data += step.data;
  row.gc += step.gc;
  row.queued += step.queued;
  row.throttled += step.throttled;
  if (step.has_collectives != 0) row.least_wait = std::min(row.least_wait, step.collective_wait);
  row.most_wait = std::max(row.most_wait, step.waiting());
  row.most_data = std::max(row.most_data, step.data);
  row.most_gc = std::max(row.most_gc, step.gc);
  row.most_in_new_phases = std::max(row.most_in_new_phases, step.in_new_phases);
}

// Keeps these rows only, and adds the transfer to each rank's work.
void Settle(StepTable& table, const std::vector<size_t>& kept) {
  const size_t before = table.rows.size();
  std::vector<StepRow> rows;
  for (const size_t row : kept) rows.push_back(table.rows[row]);
  table.rows = std::move(rows);
  const std::vector<float> transfers = table.Series(&StepRow::least_wait, table.all());
  float* next = table.own.data();
  for (size_t column = 0; column < table.columns.size(); ++column) {
    for (size_t row = 0; row < kept.size(); ++row) {
      const float work = table.own[column * before + kept[row]];
      *next++ = work > 0 ? work + transfers[row] : 0;
    }
  }
  table.own.resize(table.columns.size() * kept.size());
}

}  // namespace

double MeanOf(Steps steps, float StepRow::* field) { return CappedMean(steps, field); }

std::vector<StepRow> StepTable::EvenSample() const {
  uint32_t thinning = 0;
  for (const Column& column : columns) thinning = std::max(thinning, column.digest->thinning);
  std::vector<StepRow> sample = rows;
  std::erase_if(sample,
                [&](const StepRow& row) { return !SurvivesThinning(row.ordinal, thinning); });
  return sample.size() < kFewestStepsCompared ? rows : sample;
}

std::vector<float> StepTable::Part(size_t column, float StepSummary::* part, Rows range) const {
  std::vector<float> values(range.size());
  if (const Digest* rank = columns[column].digest) {
    ForEachStep(range.Of(rows), *rank,
                [&](size_t row, const StepSummary& step) { values[row] = step.*part; });
  }
  return values;
}

std::vector<float> StepTable::Series(float StepRow::* field, Rows range) const {
  std::vector<float> values;
  for (const StepRow& row : range.Of(rows)) values.push_back(row.*field);
  return values;
}

double StepTable::MedianOwn(size_t column, Rows range) const {
  const std::span<const float> all = range.Of(Own(column));
  if (std::ranges::count(all, 0.0F) == 0) return Median(all);
  std::vector<float> known(all.begin(), all.end());
  std::erase(known, 0.0F);
  return Median(known);
}

double StepTable::SecondsSpanned(Rows range) const {
  const int64_t steps = rows[range.end - 1].ordinal - rows[range.begin].ordinal + 1;
  return static_cast<double>(steps) * MeanOf(At(range), &StepRow::seconds);
}

uint32_t StepTable::UsualPattern(Rows range) const {
  std::vector<uint32_t> patterns;
  for (const StepRow& row : At(range)) patterns.push_back(row.pattern);
  std::ranges::sort(patterns);
  return patterns[patterns.size() / 2];
}

Ranks StepTable::RanksOf(const Columns& some) const {
  Ranks ranks;
  for (const size_t column : some) ranks.push_back(columns[column].rank);
  std::ranges::sort(ranks);
  return ranks;
}

StepTable TableOf(const Job& job) {
  StepTable table{.job = &job, .threshold = job.limits.straggler_threshold};
  for (const Digest* rank : job.by_rank) {
    if (rank != nullptr && !rank->summaries.empty()) {
      table.columns.push_back({rank->identity.rank, rank});
    }
  }
  if (table.columns.empty()) return table;
  table.sees_all_ranks = std::ssize(table.columns) == job.size();
  InferRoles(table);
  table.rows = ChooseRows(RanksThatGiveRows(table));
  table.own.resize(table.columns.size() * table.rows.size());

  std::vector<uint32_t> counts(table.rows.size());
  std::vector<uint8_t> is_unfit(table.rows.size());
  for (size_t column = 0; column < table.columns.size(); ++column) {
    // The pass is bound by memory, and the hardware cannot see the next rank's history coming.
    const std::vector<StepSummary>& next =
        table.columns[(column + 1) % table.columns.size()].digest->summaries;
    const std::span<float> work = table.Own(column);
    ForEachStep(table.rows, *table.columns[column].digest,
                [&](size_t row, const StepSummary& step) {
                  __builtin_prefetch(&next[std::min(row, next.size() - 1)]);
                  is_unfit[row] |= step.is_timed == 0;
                  const float seconds = step.seconds - step.waiting();
                  if (step.is_timed == 0 || !IsValid(seconds) || !IsValid(step.seconds)) return;
                  work[row] = seconds;
                  AddTo(table.rows[row], step);
                  ++counts[row];
                });
  }
  if (job.has_copies) RuleOutUntoldSteps(table, is_unfit);
  std::vector<size_t> kept;
  for (size_t index = 0; index < table.rows.size(); ++index) {
    // All ranks wait for one that saves, and the one that was not timed may have come last.
    if (is_unfit[index] != 0 || counts[index] == 0) continue;
    kept.push_back(index);
    StepRow& row = table.rows[index];
    if (row.least_wait == kNoWait) row.least_wait = 0;
    for (float* sum :
         {&row.seconds, &row.waiting, &row.data, &row.gc, &row.queued, &row.throttled}) {
      *sum /= static_cast<float>(counts[index]);
    }
  }
  Settle(table, kept);
  FitPipelines(table);
  return table;
}

StepTable TableOf(std::span<const double> own_seconds, const std::vector<std::string>& roles,
                  double threshold) {
  StepTable table{.threshold = threshold};
  std::map<std::string, size_t> indices;
  for (size_t rank = 0; rank < roles.size(); ++rank) {
    const auto [entry, is_new] = indices.emplace(roles[rank], table.roles.size());
    if (is_new) table.roles.push_back({roles[rank]});
    table.roles[entry->second].columns.push_back(rank);
    table.columns.push_back({.rank = static_cast<int32_t>(rank), .role = entry->second});
    table.pipelines.push_back({{rank}});
  }
  // Each step is taken to last as long as its slowest rank.
  for (size_t step = 0; step < own_seconds.size() / roles.size(); ++step) {
    double least = kNoWait;
    double most = 0;
    double sum = 0;
    double count = 0;
    for (const double seconds : own_seconds.subspan(step * roles.size(), roles.size())) {
      if (!IsValid(seconds)) continue;
      least = std::min(least, seconds);
      most = std::max(most, seconds);
      sum += seconds;
      ++count;
    }
    if (count == 0) continue;
    table.rows.push_back({.ordinal = static_cast<int64_t>(step),
                          .number = static_cast<int64_t>(step),
                          .seconds = static_cast<float>(most),
                          .waiting = static_cast<float>(most - sum / count),
                          .most_wait = static_cast<float>(most - least)});
  }
  table.own.reserve(roles.size() * table.rows.size());
  for (size_t rank = 0; rank < roles.size(); ++rank) {
    for (const StepRow& row : table.rows) {
      const double seconds = own_seconds[row.ordinal * roles.size() + rank];
      table.own.push_back(IsValid(seconds) ? static_cast<float>(seconds) : 0);
    }
  }
  return table;
}

}  // namespace stepwatch
