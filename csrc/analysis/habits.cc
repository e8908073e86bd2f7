#include "analysis/habits.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace stepwatch {
namespace {

constexpr size_t kPatternsKept = 8;
constexpr size_t kLongestPattern = 1 << 14;

}  // namespace

std::optional<Departure> Habits::Observe(const Call& call) {
  step_is_partial_ |= current_.size() >= kLongestPattern;
  if (step_is_partial_) return std::nullopt;
  const size_t position = current_.size();
  current_.push_back(call);

  const uint32_t matched_so_far = still_matching_;
  for (uint32_t left = matched_so_far; left != 0; left &= left - 1) {
    const int index = std::countr_zero(left);
    if (known_[index].calls[position] != call) still_matching_ &= ~(1U << index);
  }
  if ((matched_so_far & expected_) == 0 || (still_matching_ & expected_) != 0) return std::nullopt;

  const std::vector<Call>& habit = known_[std::countr_zero(matched_so_far & expected_)].calls;
  const auto rest = habit.begin() + static_cast<ptrdiff_t>(position);
  return Departure{.expected = *rest,
                   .actual = call,
                   .skipped = std::find(rest, habit.end(), call) != habit.end()};
}

std::optional<Departure> Habits::EndStep() {
  const std::optional<Departure> departure = Observe(Call{});
  if (!step_is_partial_) {
    if (still_matching_ == 0) {
      known_.push_front({.calls = current_, .last_step = steps_});
      if (known_.size() > kPatternsKept) known_.pop_back();
    } else {
      const auto matched = known_.begin() + std::countr_zero(still_matching_);
      std::rotate(known_.begin(), matched, matched + 1);
      Pattern& pattern = known_.front();
      const int64_t gap = steps_ - std::exchange(pattern.last_step, steps_);
      pattern.is_periodic = gap > 1 && gap == pattern.gap;
      pattern.gap = gap;
    }
  }
  current_.clear();
  step_is_partial_ = false;
  still_matching_ = (1U << known_.size()) - 1;
  ++steps_;
  expected_ = 0;
  for (size_t index = 0; index < known_.size(); ++index) {
    const Pattern& pattern = known_[index];
    if (pattern.is_periodic && pattern.last_step + pattern.gap == steps_) expected_ |= 1U << index;
  }
  if (expected_ == 0) expected_ = still_matching_;
  return departure;
}

}  // namespace stepwatch
