#include "analysis/speed/change_points.h"

#include <algorithm>
#include <cmath>

#include "analysis/statistics.h"

namespace stepwatch {
namespace {

constexpr size_t kSpikeReach = 7;
constexpr size_t kShortestLevel = 8;
constexpr size_t kMostLevels = 48;
constexpr double kZOfAChange = 5.5;
constexpr double kZByRanks = 4.8;
constexpr double kLeastStepNoise = 2e-3;

}  // namespace

Levels::Levels(std::span<const float> seconds, std::vector<double> ordinals)
    : ordinals_(std::move(ordinals)), sums_{0}, bounds_{0, seconds.size()} {
  for (const float value : seconds) logs_.push_back(std::log(value));
  raw_logs_ = logs_;
  const std::vector<float> local = RunningMedian(logs_, kSpikeReach);
  std::vector<float> differences;
  for (size_t i = 1; i < logs_.size(); ++i) differences.push_back(logs_[i] - logs_[i - 1]);
  const auto reach = static_cast<float>(differences.empty() ? 0 : 2 * MedianSigma(differences));
  for (size_t i = 0; i < logs_.size(); ++i) {
    logs_[i] = std::clamp(logs_[i], local[i] - reach, local[i] + reach);
    sums_.push_back(sums_.back() + logs_[i]);
  }
  const Noise noise = NoiseOf({&logs_, 1}, logs_.size());
  sigma_ = std::max(noise.sigma * noise.persistence, kLeastStepNoise);
  Split({0, logs_.size()});
}

double Levels::Mean(Rows rows) const {
  return (sums_[rows.end] - sums_[rows.begin]) / static_cast<double>(rows.size());
}

double Levels::Error(size_t steps) const { return sigma_ / std::sqrt(static_cast<double>(steps)); }

double Levels::ZScore(Rows before, Rows after) const {
  const auto a = static_cast<double>(before.size());
  const auto b = static_cast<double>(after.size());
  return (Mean(after) - Mean(before)) / sigma_ * std::sqrt(a * b / (a + b));
}

// Binary segmentation, the clearest change first.
void Levels::Split(Rows rows) {
  struct Cut {
    double z;
    size_t at;
    Rows rows;
  };
  std::vector<Cut> cuts;
  const auto consider = [&](Rows part) {
    Cut best{0, 0, part};
    for (size_t at = part.begin + kShortestLevel; at + kShortestLevel <= part.end; ++at) {
      const double z = std::abs(ZScore({part.begin, at}, {at, part.end}));
      if (z > best.z) best = {z, at, part};
    }
    if (best.z >= kZOfAChange) cuts.push_back(best);
  };
  for (consider(rows); !cuts.empty() && bounds_.size() <= kMostLevels;) {
    const auto clearest = std::ranges::max_element(cuts, {}, &Cut::z);
    const Cut cut = *clearest;
    cuts.erase(clearest);
    bounds_.insert(std::ranges::lower_bound(bounds_, cut.at), cut.at);
    consider({cut.rows.begin, cut.at});
    consider({cut.at, cut.rows.end});
  }
}

// The reference takes in at least half of all that came before, so that one lucky stretch cannot
// make the rest of the run look slow.
std::optional<Rise> Levels::BestRiseUntil(size_t end_bound, double least, double& best_z) const {
  std::optional<Rise> best;
  const size_t end = bounds_[end_bound];
  for (size_t onset = 1; onset < end_bound && bounds_[onset] + kFewestStepsOfAState <= end;
       ++onset) {
    const Rows after{bounds_[onset], end};
    const Rows latest{std::min(bounds_[end_bound - 1], end - kFewestStepsOfAState), end};
    for (size_t first = 0; 2 * bounds_[first] <= after.begin; ++first) {
      const Rows before{bounds_[first], after.begin};
      if (before.size() < kFewestStepsOfAState) break;
      const double z = ZScore(before, after);
      const double factor = std::exp(Mean(latest) - Mean(before));
      // Half of it must hold over the latest steps too, and beyond what noise could add.
      const double surely = Mean(latest) - Mean(before) - 3 * Error(latest.size());
      const double at_end = Mean({bounds_[end_bound - 1], end}) - Mean(before);
      if (z <= best_z || factor < 1 + least / 2 || std::min(surely, at_end) < least / 2) continue;
      best_z = z;
      best = {before, after, latest, factor};
    }
  }
  return best;
}

// Tries a level that bends into a slope, in place of one that jumps.
void Levels::FitRamp(Rise& rise) const {
  const Rows all{rise.before.begin, rise.after.end};
  const auto count = static_cast<double>(all.size());
  const double mean = Mean(all);
  double total = 0;
  for (const float value : all.Of(logs_)) total += (value - mean) * (value - mean);
  const double jump = sigma_ * ZScore(rise.before, rise.after);
  double least_left = 0.9 * (total - jump * jump);

  // Sums over the rows from the bend on, of the time since the bend.
  double sum = 0;
  double squares = 0;
  double products = 0;
  double deviations = 0;
  for (size_t bend = all.end - 1; bend-- > all.begin;) {
    const double gap = ordinals_[bend + 1] - ordinals_[bend];
    const auto later = static_cast<double>(all.end - 1 - bend);
    deviations += logs_[bend + 1] - mean;
    squares += 2 * gap * sum + later * gap * gap;
    sum += later * gap;
    products += gap * deviations;
    const double left = total - products * products / (squares - sum * sum / count);
    if (products <= 0 || later < kFewestStepsOfAState || !(left < least_left)) continue;
    least_left = left;
    rise.before = {all.begin, std::max(bend, all.begin + kShortestLevel)};
    rise.after = {bend, all.end};
    rise.is_gradual = true;
  }
  rise.factor = std::exp(Mean(rise.latest) - Mean(rise.before));
}

// Mann and Whitney's test. Where steps have two usual lengths, pulling in spikes makes runs of
// each, which look like levels.
bool Levels::HoldsByRanks(const Rise& rise) const {
  std::vector<float> before(rise.before.Of(raw_logs_).begin(), rise.before.Of(raw_logs_).end());
  std::ranges::sort(before);
  double wins = 0;
  for (const float value : rise.after.Of(raw_logs_)) {
    const auto equal = std::ranges::equal_range(before, value);
    wins +=
        static_cast<double>(equal.begin() - before.begin()) + static_cast<double>(equal.size()) / 2;
  }
  const auto a = static_cast<double>(before.size());
  const auto b = static_cast<double>(rise.after.size());
  return wins - a * b / 2 >= kZByRanks * std::sqrt(a * b * (a + b + 1) / 12);
}

std::optional<Rise> Levels::FindRise(double least, bool only_ongoing) const {
  const auto confirmed = [&](std::optional<Rise> rise) {
    if (rise) FitRamp(*rise);
    return rise && rise->factor >= 1 + least && HoldsByRanks(*rise) ? rise : std::nullopt;
  };
  double best_z = kZOfAChange;
  std::optional<Rise> rise = confirmed(BestRiseUntil(bounds_.size() - 1, least, best_z));
  if (rise || only_ongoing) return rise;
  best_z = kZOfAChange;
  for (size_t end_bound = 2; end_bound + 1 < bounds_.size(); ++end_bound) {
    double z = best_z;
    if (const std::optional<Rise> past = confirmed(BestRiseUntil(end_bound, least, z))) {
      rise = past;
      best_z = z;
    }
  }
  return rise;
}

size_t Levels::LatestChange(double least) const {
  const size_t end = logs_.size();
  for (size_t bound = bounds_.size() - 2; bound > 0; --bound) {
    const size_t at = bounds_[bound];
    const double change = Mean({at, end}) - Mean({bounds_[bound - 1], at});
    if (end - at >= kFewestStepsOfAState && std::abs(change) >= std::log1p(least)) return at;
  }
  return 0;
}

}  // namespace stepwatch
