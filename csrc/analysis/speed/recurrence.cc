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

}  // namespace stepwatch
