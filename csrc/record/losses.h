// A rank's losses: the event that carries one, and the bounded part of a digest that they make.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <compare>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "record/codec.h"
#include "record/event.h"

namespace stepwatch {

struct Loss {
  int64_t step = 0;
  double value = 0;
  int64_t given_ns = 0;  // when the script gave it; a device may get there much later

  Event ToEvent(int64_t now_ns) const {
    constexpr double kLargest = std::numeric_limits<float>::max();
    const double held = std::isfinite(value) ? std::clamp(value, -kLargest, kLargest) : value;
    const int64_t delay_us = std::clamp<int64_t>((now_ns - given_ns + 999) / 1000, 0, UINT32_MAX);
    return {.time_ns = now_ns,
            .value = step,
            .seq = static_cast<uint32_t>(delay_us),
            .tag = std::bit_cast<int32_t>(static_cast<float>(held)),
            .kind = EventKind::kLoss};
  }
  static Loss Of(const Event& event) {
    return {event.value, std::bit_cast<float>(event.tag),
            event.time_ns - 1000 * int64_t{event.seq}};
  }
};

// Orders steps also in a job that goes back to a checkpoint.
struct LossPosition {
  int64_t rewinds = 0;
  int64_t step = 0;

  auto operator<=>(const LossPosition&) const = default;
};

// A stretch of steps whose losses were not finite, or far above the usual.
struct LossEpisode {
  LossPosition first;
  LossPosition confirmed;  // where it became certain
  LossPosition last;
  std::optional<LossPosition> ended;
  std::optional<LossPosition> before;  // the latest earlier step with a loss
  float value = 0;                     // the first that was not finite, or the peak
  float usual = 0;                     // the loss before, or the recent median
  bool is_sheer = false;               // a spike that needs no other rank to bear it out
  int64_t times = 1;                   // above 1 if it stands for several
  int64_t given_ns = 0;                // of its first loss
  int64_t confirmed_ns = 0;
  STEPWATCH_FIELDS(first, confirmed, last, ended, before, value, usual, is_sheer, times, given_ns,
                   confirmed_ns)
};

// Losses above `bar`, which is fixed when they begin.
struct LossRise {
  LossEpisode episode;
  float bar = 0;
  float leap = 0;  // above this, one loss is enough
  float sheer = 0;
  int32_t steps_above = 0;
  int32_t steps_below = 0;
  bool is_spike = false;
  STEPWATCH_FIELDS(episode, bar, leap, sheer, steps_above, steps_below, is_spike)
};

struct Losses {
  int64_t count = 0;
  LossPosition latest;
  std::optional<LossPosition> previous;
  std::vector<float> recent;  // finite ones, oldest first
  std::optional<float> initial;
  bool varies = false;
  std::optional<LossRise> rise;
  std::vector<LossEpisode> not_finite;  // oldest first
  std::vector<LossEpisode> spikes;
  STEPWATCH_FIELDS(count, latest, previous, recent, initial, varies, rise, not_finite, spikes)
};

}  // namespace stepwatch
