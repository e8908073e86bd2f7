#include "analysis/speed/slow_ranks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace stepwatch {
namespace {

constexpr float kUnknown = std::numeric_limits<float>::quiet_NaN();
// Short windows find a clear straggler soon; long ones find one through noise.
constexpr size_t kWindows[] = {kFewestStepsOfAState, 48, 96, 192, 384, 768};
constexpr size_t kPeersInAMedian = 255;
constexpr size_t kPeersSampled = 31;
constexpr size_t kFewestToShowWander = 4;
constexpr double kWandersOfAStraggler = 5;
constexpr double kLeastSigma = 1e-3;
// Set so that the seeded simulation of healthy jobs stays well under one false alarm in 1,000.
constexpr double kCaution = 50;
// A rank that is slow in fewer of its steps is doing something now and then.
constexpr double kLeastShareOfSteps = 0.6;

float Contrast(float own, float others) { return 2 * (own - others) / (own + others); }
double SlowdownOf(double contrast) { return 2 * contrast / std::max(2 - contrast, 1e-6); }

std::vector<float> Known(std::span<const float> excess) {
  std::vector<float> known(excess.begin(), excess.end());
  std::erase_if(known, [](float value) { return std::isnan(value); });
  return known;
}

// Without the pauses that may come on top.
double CoreLevel(std::span<const float> excess) {
  return Level(excess, Median(excess), MedianSigma(excess));
}

// The stretch in which the rank is nearer to `level` than to its peers.
Rows Narrow(std::span<const float> excess, size_t first, double level) {
  Rows best{first, excess.size()};
  double best_sum = 0;
  double sum = 0;
  for (size_t begin = first, end = first + 1; end <= excess.size(); ++end) {
    if (!std::isnan(excess[end - 1])) {
      sum += std::clamp<double>(excess[end - 1], -level, 2 * level) - level / 2;
    }
    if (sum > best_sum) {
      best_sum = sum;
      best = {begin, end};
    } else if (sum <= 0) {
      sum = 0;
      begin = end;
    }
  }
  return best;
}

}  // namespace

Peers::Peers(std::vector<std::span<const float>> own, Demands demands)
    : own_(std::move(own)),
      demands_(demands),
      steps_(own_.front().size()),
      sums_(steps_ + 1),
      leads_(steps_ + 1) {
  FindMedians();
  usual_own_ = Median(Known(pivots_));
  std::vector<std::vector<float>> series;
  for (const size_t member : SampleOf(own_.size(), kPeersSampled)) {
    Excess(member, {0, steps_}, series.emplace_back());
  }
  const size_t samples = std::max<size_t>((series.size() - 1) * steps_, 1);
  noise_ = NoiseOf(series, samples);
  noise_.sigma = std::max(noise_.sigma, kLeastSigma);
  // As Student's t, since the noise is itself measured; differences tell it about half as well.
  const double freedom = 0.55 * static_cast<double>(samples);
  required_z_ = std::sqrt(freedom * std::expm1(2 * std::log(kCaution * demands_.looks) / freedom));
}

void Peers::FindMedians() {
  const std::vector<size_t> members = SampleOf(own_.size(), kPeersInAMedian);
  std::vector<float> row;
  for (size_t step = 0; step < steps_; ++step) {
    row.clear();
    for (const size_t member : members) {
      if (own_[member][step] > 0) row.push_back(own_[member][step]);
    }
    std::ranges::sort(row);
    if (row.size() < 2) row.assign(2, kUnknown);
    const size_t middle = (row.size() - 1) / 2;
    const bool is_odd = row.size() % 2 == 1;
    pivots_.push_back(row[middle]);
    for_slow_.push_back(is_odd ? (row[middle - 1] + row[middle]) / 2 : row[middle]);
    for_fast_.push_back(is_odd ? (row[middle] + row[middle + 1]) / 2 : row[middle + 1]);
  }
}

void Peers::Excess(size_t member, Rows rows, std::vector<float>& excess) const {
  excess.resize(rows.size());
  for (size_t step = rows.begin; step < rows.end; ++step) {
    const float own = own_[member][step];
    const float others[] = {for_fast_[step], for_slow_[step]};  // indexed, to spare a branch
    excess[step - rows.begin] = own > 0 ? Contrast(own, others[own > pivots_[step]]) : kUnknown;
  }
}

double Peers::Error(double sigma, size_t steps) const {
  const double of_reference =
      demands_.reference_steps > 0 ? 2 / static_cast<double>(demands_.reference_steps) : 0;
  return sigma * noise_.persistence * std::sqrt(1 / static_cast<double>(steps) + of_reference);
}

double Peers::Slowdown(size_t member, Rows rows) const {
  std::vector<float> excess;
  Excess(member, rows, excess);
  excess = Known(excess);
  return excess.empty() ? 0 : SlowdownOf(Level(excess, Median(excess), noise_.sigma));
}

// With skewed noise, or one fast rank among three, most ranks are above the others' median.
double Peers::UsualLevel(Rows rows) {
  const auto [entry, is_new] = usual_levels_.try_emplace({rows.begin, rows.end});
  if (is_new) {
    std::vector<float> slowdowns;
    for (const size_t member : SampleOf(own_.size(), kPeersSampled)) {
      slowdowns.push_back(static_cast<float>(Slowdown(member, rows)));
    }
    std::ranges::sort(slowdowns);
    entry->second = Contrast(1 + std::max(slowdowns[(slowdowns.size() - 1) / 2], 0.0F), 1);
  }
  return entry->second;
}

// How far the members' levels over so many steps move in the course of the run, as when each reads
// a shard with its own sequence lengths. 0 where too few could show it.
double Peers::Wander(size_t steps) {
  const auto [entry, is_new] = wanders_.try_emplace(steps);
  if (!is_new || own_.size() < kFewestToShowWander) return entry->second;
  const size_t pairs = steps_ / steps / 2;
  std::vector<float> moves;
  for (const size_t member : SampleOf(own_.size(), kPeersSampled)) {
    const auto level = [&](size_t block) {
      return Slowdown(member, {block * steps, (block + 1) * steps});
    };
    for (const size_t block : SampleOf(pairs, kPeersSampled / 2)) {
      moves.push_back(static_cast<float>(std::abs(level(block) - level(block + pairs))));
    }
  }
  // Few long blocks tell it badly, and it can fall no faster than independent noise does.
  if (steps >= 2 * kWindows[0]) entry->second = Wander(steps / 2) / std::numbers::sqrt2;
  if (moves.size() < kFewestStepsCompared) return entry->second;
  // A low quantile, since up to half of the members may really have become slow.
  constexpr double kOfNormal = 0.385 * std::numbers::sqrt2;
  const double chance = 1 + 2 / std::sqrt(static_cast<double>(moves.size()));
  return entry->second = std::max(entry->second, Quantile(moves, 0.3) / kOfNormal / chance);
}

std::optional<double> Peers::LevelIfSlow(Rows window, bool passes_by_count) {
  const std::vector<float> excess = Known(window.Of(excess_));
  if (excess.size() < kFewestStepsCompared) return std::nullopt;
  const double threshold = Contrast(static_cast<float>(1 + demands_.threshold), 1);
  const double in_most_steps = Quantile(excess, 1 - kLeastShareOfSteps);
  if (in_most_steps < threshold / 2) return std::nullopt;
  const double median = Median(excess);

  // One rank may be noisier than the rest; by less than a fifth, that is likely to be chance.
  const double sigma = std::max(noise_.sigma, Spread(excess, median) / 1.2);
  const double level = Level(excess, median, sigma);
  const double wander = Wander(std::min(window.size(), std::max(steps_ / 4, kWindows[0])));
  // Pauses of its peers lower the level, and by count they do not matter.
  const double steady = passes_by_count ? in_most_steps : std::min(median, level);
  if (steady < threshold / 2 + kWandersOfAStraggler * wander) return std::nullopt;
  if (passes_by_count && median - UsualLevel(window) >= threshold) return median;
  // The margin keeps a real but small difference from passing on a lucky window.
  const double required =
      std::max(threshold, threshold / 2 + required_z_ * Error(sigma, excess.size()));
  if (level < required || level - UsualLevel(window) < required) return std::nullopt;
  return level;
}

std::optional<SlowStretch> Peers::LatestSlowStretch() {
  // Running sums rule out nearly all windows at a glance.
  const auto cap = static_cast<float>(2 * demands_.threshold + 3 * noise_.sigma);
  const auto clearly = static_cast<float>(0.75 * demands_.threshold);
  float sum = 0;
  int32_t lead = 0;
  for (size_t step = 0; step < steps_; ++step) {
    const float excess = excess_[step];
    sums_[step + 1] = sum += std::max(-cap, std::min(cap, excess));  // which takes NaN for the cap
    leads_[step + 1] = lead += (excess >= clearly) - (excess < clearly);
  }
  std::vector<std::pair<Rows, double>> slow;
  for (const size_t wanted : kWindows) {
    const size_t size = std::min(wanted, steps_);
    const double required = demands_.threshold / 2 + required_z_ * Error(noise_.sigma, size);
    const double least_sum = 0.55 * std::min<double>(required, cap) * static_cast<double>(size);
    // A sign test, which frequent pauses cannot blunt. A measured reference would bias it.
    const double least_lead = demands_.reference_steps > 0
                                  ? HUGE_VAL
                                  : required_z_ * noise_.persistence * std::sqrt(size);
    for (size_t end = steps_; end >= size; end -= std::min(end, size / 3)) {
      const Rows window{end - size, end};
      const bool passes_by_count = leads_[end] - leads_[window.begin] >= least_lead;
      if (!passes_by_count && sums_[end] - sums_[window.begin] < least_sum) continue;
      if (const auto level = LevelIfSlow(window, passes_by_count)) {
        slow.emplace_back(window, *level);
      }
    }
    if (size == steps_) break;
  }
  if (slow.empty()) return std::nullopt;

  std::ranges::stable_sort(slow, std::greater(), [](const auto& found) { return found.first.end; });
  size_t first = slow.front().first.begin;
  for (const auto& [window, level] : slow) {
    if (window.end >= first) first = std::min(first, window.begin);
  }
  const Rows rows = Narrow(excess_, first - std::min(first, kWindows[0]), slow.front().second);
  const std::vector<float> excess = Known(rows.Of(excess_));
  const double level = CoreLevel(excess);
  if (SlowdownOf(level) < demands_.threshold) return std::nullopt;  // the window was a lucky one
  return SlowStretch{rows, SlowdownOf(level), level / Error(noise_.sigma, excess.size())};
}

Standing Peers::Judge(size_t member) {
  Excess(member, {0, steps_}, excess_);
  std::span<const float> own = own_[member];
  std::span<const float> excess = excess_;
  std::vector<float> known_own;
  std::vector<float> known_excess;
  if (std::ranges::any_of(excess, [](float value) { return std::isnan(value); })) {
    std::ranges::remove_copy(own, std::back_inserter(known_own), 0.0F);
    own = known_own;
    excess = known_excess = Known(excess);
  }
  Standing standing{.own_seconds = Median(own)};
  if (excess.size() < kFewestStepsCompared) return standing;
  const double centre =
      Contrast(static_cast<float>(standing.own_seconds), static_cast<float>(usual_own_));
  // A second median for each rank would take a fifth of the whole pass.
  const bool is_near = std::abs(centre) < noise_.sigma && own_.size() > kPeersSampled;
  standing.z_score = Level(excess, is_near ? centre : Median(excess), noise_.sigma) /
                     Error(noise_.sigma, excess.size());
  standing.slow = LatestSlowStretch();
  return standing;
}

}  // namespace stepwatch
