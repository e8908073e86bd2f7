// What a fault costs: replays each step with the own times that the ranks would have without it.
//
// A step lasts as long as its slowest pipeline. With m micro-batches, a pipeline takes its
// heaviest stage's time and 1/m of the others'; that share is fitted to what was measured.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "analysis/speed/step_table.h"

namespace stepwatch {

// Changes one column's own times, which cover the rows in question. Unknown ones stay unknown.
using Cure = std::function<void(size_t column, std::span<float> own)>;

// The least cost of a finding whose cause is plain, and of one that noise could also give.
inline constexpr double kLeastCost = 0.05;
inline constexpr double kLeastUnexplainedCost = 0.1;

void FitPipelines(StepTable& table);

// Raises each of `longest` to what the pipeline takes in that step.
void ExtendByPipeline(const StepTable& table, const Pipeline& pipeline, Rows rows,
                      std::span<float> longest);
// What each step would take with the cure, if any.
std::vector<float> Replay(const StepTable& table, Rows rows, const Cure& cure = {},
                          bool is_balanced = false);
// The seconds that each step would gain.
std::vector<float> Savings(const StepTable& table, Rows rows, const Cure& cure,
                           bool is_balanced = false);
void ApplyCure(StepTable& table, Rows rows, const Cure& cure);

// The share of the rows' time.
double CostOf(const StepTable& table, Rows rows, std::span<const float> savings);

bool IsOngoing(const StepTable& table, Rows rows);
// Below these two, a difference is the operating system's jitter or a passing hiccup.
bool IsAboveJitter(const StepTable& table, double seconds_a_step);
bool Lasts(const StepTable& table, Rows rows);
// What the wait for a core may add to a step by itself. A device runs on meanwhile, so 0 there.
double QueuedSeconds(const StepTable& table, Rows rows);
// The same, for collectives: on the host, each passes through several threads.
inline double QueuedInTransfers(const StepTable& table, Rows rows) {
  return 3 * QueuedSeconds(table, rows);
}
// Whether a cost that nothing in the record explains is more than a busy host would give.
bool IsBeyondNoise(const StepTable& table, Rows rows, double cost);
// Whether a cost reaches `least`, is above the jitter, and lasts.
bool Matters(const StepTable& table, Rows rows, double cost, double least);

}  // namespace stepwatch
