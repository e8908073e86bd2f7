// The timed steps of all ranks, lined up by ordinal: what every analysis of speed works on.
//
// A rank's own time is its step less the time that other ranks held it up. The rank that came last
// to the collectives waited for nobody, so its time in them counts as transfer for all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "analysis/finding.h"
#include "analysis/job.h"

namespace stepwatch {

inline constexpr size_t kFewestStepsCompared = 12;
// What a state of the job must last to be judged.
inline constexpr size_t kFewestStepsOfAState = 24;

struct Rows {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool operator==(const Rows&) const = default;
  template <class Values>
  auto Of(Values&& values) const {
    return std::span(values).subspan(begin, size());
  }
};

// One step, in seconds. The plain names are means over ranks.
struct StepRow {
  int64_t ordinal = 0;
  int64_t number = 0;
  uint32_t pattern = 0;  // summed over ranks
  float seconds = 0;
  float waiting = 0;
  float data = 0;
  float gc = 0;
  float queued = 0;
  float throttled = 0;
  float least_wait = 0;  // in collectives
  float most_wait = 0;
  float most_data = 0;
  float most_gc = 0;
  float most_in_new_phases = 0;
  float explained = 0;  // by stragglers
};

using Steps = std::span<const StepRow>;

// As CappedMean.
double MeanOf(Steps steps, float StepRow::* field);

struct Column {
  int32_t rank = 0;
  const Digest* digest = nullptr;
  size_t role = 0;
  float StepSummary::* cured_part = nullptr;  // what made it a straggler
};

using Columns = std::vector<size_t>;

struct RoleMembers {
  std::string name;
  Columns columns;
};

// Ranks that pass work on to each other. A rank that passes none on is one by itself.
struct Pipeline {
  Columns columns;
  float serial = 0;  // the share of the lighter stages' time that the heaviest does not hide
};

struct StepTable {
  const Job* job = nullptr;  // null for times measured elsewhere, whose unit is unknown
  double threshold = 0;
  bool sees_all_ranks = true;
  std::vector<StepRow> rows;
  std::vector<Column> columns;
  std::vector<RoleMembers> roles;
  std::vector<Pipeline> pipelines;
  float typical_serial = 0;   // that of a pipeline with no straggler
  float balanced_serial = 0;  // that of a pipeline whose stages are even
  // Column by column; 0 where unknown. Each finding takes its fault out, so that the next one
  // sees only what is left.
  std::vector<float> own;

  Steps At(Rows range) const { return range.Of(rows); }
  // Without the recent ones that thinning will drop, so that no part of the run counts for more.
  std::vector<StepRow> EvenSample() const;
  Rows all() const { return {0, rows.size()}; }
  std::span<float> Own(size_t column) { return {own.data() + column * rows.size(), rows.size()}; }
  std::span<const float> Own(size_t column) const {
    return {own.data() + column * rows.size(), rows.size()};
  }
  // 0 where unknown.
  std::vector<float> Part(size_t column, float StepSummary::* part, Rows range) const;
  std::vector<float> Series(float StepRow::* field, Rows range) const;
  // Over the range, where it is known; NaN if nowhere.
  double MedianOwn(size_t column, Rows range) const;
  // The time from the first of these rows to the last, with the steps that were not kept.
  double SecondsSpanned(Rows range) const;
  uint32_t UsualPattern(Rows range) const;
  Ranks RanksOf(const Columns& some) const;
};

StepTable TableOf(const Job& job);
// `own_seconds` is steps x ranks, and `roles` has a name for each rank.
StepTable TableOf(std::span<const double> own_seconds, const std::vector<std::string>& roles,
                  double threshold);

}  // namespace stepwatch
