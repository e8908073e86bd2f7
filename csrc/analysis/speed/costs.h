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
// Whether a cost reaches `least`, and passes those two.
bool Matters(const StepTable& table, Rows rows, double cost, double least);

}  // namespace stepwatch
