#include "analysis/speed/costs.h"

#include <algorithm>

#include "analysis/speed/roles.h"
#include "analysis/statistics.h"

namespace stepwatch {
namespace {

constexpr double kLeastSecondsAStep = 1e-3;
constexpr double kLeastOngoingSeconds = 2;
constexpr double kLeastPastSeconds = 10;
constexpr size_t kStepsFitted = 32;

// `own` and `scratch` are the same size.
std::span<const float> Cured(std::span<const float> own, size_t column, const Cure& cure,
                             std::span<float> scratch) {
  if (!cure) return own;
  std::ranges::copy(own, scratch.begin());
  cure(column, scratch);
  for (size_t i = 0; i < own.size(); ++i) {
    scratch[i] = own[i] > 0 ? std::max(scratch[i], own[i] * 1e-3F) : 0;
  }
  return scratch;
}

void Extend(const StepTable& table, const Columns& columns, float serial, Rows rows,
            const Cure& cure, std::span<float> longest) {
  thread_local std::vector<float> scratch;
  scratch.resize(rows.size());
  if (columns.size() == 1) {
    const auto own = Cured(rows.Of(table.Own(columns[0])), columns[0], cure, scratch);
    for (size_t i = 0; i < own.size(); ++i) longest[i] = std::max(longest[i], own[i]);
    return;
  }
  std::vector<float> heaviest(rows.size());
  std::vector<float> sum(rows.size());
  for (const size_t column : columns) {
    const auto own = Cured(rows.Of(table.Own(column)), column, cure, scratch);
    for (size_t i = 0; i < own.size(); ++i) {
      heaviest[i] = std::max(heaviest[i], own[i]);
      sum[i] += own[i];
    }
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    const float transfers = table.rows[rows.begin + i].least_wait * (columns.size() - 1);
    const float lighter = std::max(sum[i] - heaviest[i] - transfers, 0.0F);
    longest[i] = std::max(longest[i], heaviest[i] + serial * lighter);
  }
}

// The stage that ends last spends the pipeline's whole time at work or waiting for messages.
float FitSerial(const StepTable& table, const Pipeline& pipeline, Rows rows) {
  std::vector<float> parallel(rows.size());
  std::vector<float> serial(rows.size());
  std::vector<float> measured(rows.size());
  Extend(table, pipeline.columns, 0, rows, {}, parallel);
  Extend(table, pipeline.columns, 1, rows, {}, serial);
  for (const size_t column : pipeline.columns) {
    const std::vector<float> waits = table.Part(column, &StepSummary::message_wait, rows);
    const std::span<const float> own = rows.Of(table.Own(column));
    for (size_t i = 0; i < rows.size(); ++i) measured[i] = std::max(measured[i], own[i] + waits[i]);
  }
  const double share = (Median(measured) - Median(parallel)) / (Median(serial) - Median(parallel));
  return share > 0 ? static_cast<float>(std::min(share, 1.0)) : 0;
}

}  // namespace

void FitPipelines(StepTable& table) {
  const Rows latest{table.rows.size() - std::min(table.rows.size(), kStepsFitted),
                    table.rows.size()};
  std::vector<float> shares;
  uint32_t fewest_messages = UINT32_MAX;
  for (Pipeline& pipeline : table.pipelines) {
    if (pipeline.columns.size() == 1) continue;
    shares.push_back(pipeline.serial = FitSerial(table, pipeline, latest));
    const uint32_t messages = UsualStep(*table.columns[pipeline.columns[0]].digest).messages;
    fewest_messages = std::min(fewest_messages, std::max(messages, 2U));
  }
  if (shares.empty()) return;
  // A heavy first stage hides the bubble, which comes back once the stages are even. That stage
  // has at least two messages for each micro-batch.
  const auto median = static_cast<float>(Quantile(shares, 0.5));
  table.balanced_serial = std::max(median, 2 / static_cast<float>(fewest_messages));
  table.typical_serial = shares.size() > 1 ? median : table.balanced_serial;
}

void ExtendByPipeline(const StepTable& table, const Pipeline& pipeline, Rows rows,
                      std::span<float> longest) {
  Extend(table, pipeline.columns, pipeline.serial, rows, {}, longest);
}

std::vector<float> Replay(const StepTable& table, Rows rows, const Cure& cure, bool is_balanced) {
  std::vector<float> longest(rows.size());
  for (const Pipeline& pipeline : table.pipelines) {
    const float serial = is_balanced ? table.balanced_serial : pipeline.serial;
    Extend(table, pipeline.columns, serial, rows, cure, longest);
  }
  return longest;
}

std::vector<float> Savings(const StepTable& table, Rows rows, const Cure& cure, bool is_balanced) {
  std::vector<float> savings = Replay(table, rows);
  const std::vector<float> cured = Replay(table, rows, cure, is_balanced);
  for (size_t i = 0; i < savings.size(); ++i) savings[i] = std::max(savings[i] - cured[i], 0.0F);
  return savings;
}

void ApplyCure(StepTable& table, Rows rows, const Cure& cure) {
  std::vector<float> scratch(rows.size());
  for (size_t column = 0; column < table.columns.size(); ++column) {
    const std::span<float> own = rows.Of(table.Own(column));
    std::ranges::copy(Cured(own, column, cure, scratch), own.begin());
  }
}

double CostOf(const StepTable& table, Rows rows, std::span<const float> savings) {
  return std::min(CappedMean(savings) / MeanOf(table.At(rows), &StepRow::seconds), 1.0);
}

bool IsOngoing(const StepTable& table, Rows rows) {
  return rows.end + kFewestStepsCompared > table.rows.size();
}

bool IsAboveJitter(const StepTable& table, double seconds_a_step) {
  return table.job == nullptr || seconds_a_step >= kLeastSecondsAStep;
}

bool Lasts(const StepTable& table, Rows rows) {
  const double least = IsOngoing(table, rows) ? kLeastOngoingSeconds : kLeastPastSeconds;
  return table.job == nullptr || table.SecondsSpanned(rows) >= least;
}

double QueuedSeconds(const StepTable& table, Rows rows) {
  const Digest* rank = table.columns.front().digest;
  return rank != nullptr && rank->device.empty() ? MeanOf(table.At(rows), &StepRow::queued) : 0;
}

bool IsBeyondNoise(const StepTable& table, Rows rows, double cost) {
  const double seconds = MeanOf(table.At(rows), &StepRow::seconds);
  return Matters(table, rows, cost - QueuedSeconds(table, rows) / seconds, kLeastUnexplainedCost);
}

bool Matters(const StepTable& table, Rows rows, double cost, double least) {
  return cost >= least && Lasts(table, rows) &&
         IsAboveJitter(table, cost * MeanOf(table.At(rows), &StepRow::seconds));
}

}  // namespace stepwatch
