// The first stage of the loss watch: one rank's losses, into episodes.

#include <algorithm>
#include <cmath>
#include <limits>

#include "analysis/numerics.h"

namespace stepwatch {
namespace {

constexpr size_t kFirstEpisodesKept = 4;
constexpr size_t kEpisodesKept = 12;

constexpr size_t kRecentLosses = 128;
constexpr size_t kFewestLosses = 32;
// The latest are left out of the usual, or a spike that takes a few steps would raise its own bar.
constexpr size_t kLatestLeftOut = 4;
constexpr int kStepsToCalmDown = 8;
constexpr int kStepsToANewLevel = 64;

// A rise must be large against the loss's noise, its level, and how far it has fallen: near zero,
// ten times the level can mean nothing.
struct Margins {
  float spreads, levels, falls;
};
constexpr Margins kLasting{4, 0.1F, 0.02F};
constexpr Margins kLeap{10, 1, 0.1F};
constexpr Margins kSheer{40, 4, 0.1F};
// Only a loss as steady as this can leap. Any other has tails that its recent past may not show.
constexpr float kSteadySpread = 0.25F;

void Keep(std::vector<LossEpisode>& episodes, const LossEpisode& episode) {
  if (episodes.size() >= kEpisodesKept) {
    LossEpisode& many = episodes[kFirstEpisodesKept];
    const LossEpisode& next = episodes[kFirstEpisodesKept + 1];
    many.last = next.last;
    many.ended = next.ended;
    many.times += next.times;
    episodes.erase(episodes.begin() + kFirstEpisodesKept + 1);
  }
  episodes.push_back(episode);
}

LossEpisode* Open(std::vector<LossEpisode>& episodes) {
  return episodes.empty() || episodes.back().ended ? nullptr : &episodes.back();
}

LossEpisode BeginEpisode(const Losses& losses, const Event& event, float usual) {
  const Loss loss = Loss::Of(event);
  return {.first = losses.latest,
          .confirmed = losses.latest,
          .last = losses.latest,
          .before = losses.previous,
          .value = static_cast<float>(loss.value),
          .usual = usual,
          .given_ns = loss.given_ns,
          .confirmed_ns = event.time_ns};
}

std::optional<LossRise> BeginRise(Losses& losses, const Event& event, float value) {
  if (losses.recent.size() < kFewestLosses) return std::nullopt;
  const auto past_end = losses.recent.end() - kLatestLeftOut;
  // Most losses are not among the highest, which is quick to see.
  const auto is_higher = [&](float past) { return past >= value; };
  if (losses.initial && std::count_if(losses.recent.begin(), past_end, is_higher) >= 2) {
    return std::nullopt;
  }
  std::vector<float> past(losses.recent.begin(), past_end);
  std::ranges::sort(past);
  const float usual = past[past.size() / 2];
  if (!losses.initial) losses.initial = usual;
  // All but the two extremes: a deviation would hide the heavy tail that small batches have.
  const float high = past[past.size() - 2];
  const float spread = std::max(high - usual, (high - past[1]) / 2);
  const auto above = [&](const Margins& margins) {
    return usual + std::max({margins.spreads * spread, margins.levels * std::abs(usual),
                             margins.falls * (*losses.initial - usual)});
  };
  if (value <= above(kLasting)) return std::nullopt;
  constexpr float kNever = std::numeric_limits<float>::infinity();
  const bool is_steady = spread < kSteadySpread * std::abs(usual);
  return LossRise{.episode = BeginEpisode(losses, event, usual),
                  .bar = above(kLasting),
                  .leap = is_steady ? above(kLeap) : kNever,
                  .sheer = is_steady ? above(kSheer) : kNever,
                  .steps_above = 1};
}

void EndRise(Losses& losses) {
  if (LossEpisode* spike = Open(losses.spikes)) spike->ended = losses.latest;
  losses.rise.reset();
}

void FollowRise(Losses& losses, const Event& event, float value, bool is_new_step) {
  LossRise& rise = *losses.rise;
  if (value <= rise.bar) {
    rise.steps_below += is_new_step;
    if (!rise.is_spike || rise.steps_below >= kStepsToCalmDown) EndRise(losses);
    return;
  }
  LossEpisode& episode = rise.episode;
  rise.steps_above += episode.last != losses.latest;
  rise.steps_below = 0;
  episode.last = losses.latest;
  episode.value = std::max(episode.value, value);
  episode.is_sheer |=
      value > rise.sheer || (value > rise.leap && rise.steps_above >= kStepsOfASpike);
  if (LossEpisode* spike = Open(losses.spikes)) {
    *spike = episode;
  } else if (value > rise.leap || rise.steps_above >= kStepsOfASpike) {
    rise.is_spike = true;
    episode.confirmed = losses.latest;
    episode.confirmed_ns = event.time_ns;
    Keep(losses.spikes, episode);
  }
  if (rise.steps_above >= kStepsToANewLevel) EndRise(losses);
}

}  // namespace

void ObserveLoss(Losses& losses, const Event& event) {
  const Loss loss = Loss::Of(event);
  const auto value = static_cast<float>(loss.value);
  const bool is_first = losses.count++ == 0;
  const bool is_new_step = is_first || loss.step != losses.latest.step;
  const bool rewinds = !is_first && loss.step < losses.latest.step;
  if (is_new_step && !is_first) losses.previous = losses.latest;
  losses.latest = {losses.latest.rewinds + rewinds, loss.step};

  std::vector<float>& recent = losses.recent;
  LossEpisode* not_finite = Open(losses.not_finite);
  if (!std::isfinite(value)) {
    EndRise(losses);
    // An earlier micro-batch of this step may have seemed to end it.
    if (!losses.not_finite.empty() && losses.not_finite.back().ended == losses.latest) {
      not_finite = &losses.not_finite.back();
      not_finite->ended.reset();
    }
    if (not_finite != nullptr) {
      not_finite->last = losses.latest;
    } else {
      Keep(losses.not_finite, BeginEpisode(losses, event, recent.empty() ? NAN : recent.back()));
    }
    return;
  }
  if (not_finite != nullptr && not_finite->last < losses.latest) not_finite->ended = losses.latest;

  if (rewinds) {  // an earlier checkpoint has a higher loss
    EndRise(losses);
    recent.clear();
  }
  if (!losses.rise) losses.rise = BeginRise(losses, event, value);
  if (losses.rise) FollowRise(losses, event, value, is_new_step);
  losses.varies |= !recent.empty() && value != recent.back();
  if (recent.size() >= kRecentLosses) recent.erase(recent.begin());
  recent.push_back(value);
}

}  // namespace stepwatch
