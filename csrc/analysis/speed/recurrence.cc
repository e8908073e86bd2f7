#include "analysis/speed/recurrence.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "analysis/statistics.h"

namespace stepwatch {
namespace {

constexpr double kShareOnSchedule = 0.7;
constexpr double kTolerance = 0.1;  // a schedule may go by the clock
constexpr int64_t kLeastDivisorNotByChance = 5;

}  // namespace

Recurrence RecurrenceOf(std::span<const int64_t> ordinals) {
  std::vector<float> gaps;
  int64_t divisor = 0;
  for (size_t i = 1, first = 0; i < ordinals.size(); ++i) {
    if (ordinals[i] == ordinals[i - 1] + 1) continue;
    const int64_t gap = ordinals[i] - ordinals[std::exchange(first, i)];
    gaps.push_back(static_cast<float>(gap));
    divisor = std::gcd(divisor, gap);
  }
  Recurrence recurrence{gaps.size() + !ordinals.empty()};
  if (recurrence.episodes < kFewestEpisodes) return recurrence;
  const double usual = Quantile(gaps, 0.5);
  const auto on_schedule = static_cast<double>(std::ranges::count_if(
      gaps, [&](double gap) { return std::abs(gap - usual) <= kTolerance * usual; }));
  if (on_schedule >= kShareOnSchedule * static_cast<double>(gaps.size())) {
    recurrence.period = std::llround(usual);
  } else if (divisor >= kLeastDivisorNotByChance) {
    recurrence.period = divisor;
  }
  return recurrence;
}

std::vector<int64_t> OffSchedule(std::vector<int64_t> ordinals, std::span<const int64_t> all) {
  constexpr size_t kTried = 12;
  constexpr int kMostSchedules = 4;
  const std::vector<int64_t> given = ordinals;
  const auto remove_one = [&] {
    const size_t tried = std::min(ordinals.size(), kTried);
    for (size_t first = 0; first < tried; ++first) {
      for (size_t next = first + 1; next < tried; ++next) {
        const auto is_due = [from = ordinals[first], period = ordinals[next] - ordinals[first]](
                                int64_t ordinal) { return (ordinal - from) % period == 0; };
        const auto kept = static_cast<size_t>(std::ranges::count_if(given, is_due));
        if (kept > kFewestEpisodes &&
            10 * kept >= 9 * static_cast<size_t>(std::ranges::count_if(all, is_due))) {
          return std::erase_if(ordinals, is_due) > 0;
        }
      }
    }
    return false;
  };
  for (int schedules = 0; schedules < kMostSchedules && remove_one(); ++schedules) {
  }
  return ordinals;
}

}  // namespace stepwatch
