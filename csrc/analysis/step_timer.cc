#include "analysis/step_timer.h"

#include <algorithm>
#include <ranges>

namespace stepwatch {
namespace {

constexpr size_t kMostStepsOpen = 4096;
constexpr size_t kMostDeviceTimes = 1 << 15;
constexpr size_t kMostPartners = 64;
constexpr size_t kMostPhases = 64;
constexpr int64_t kNegligibleSavesInAStep = 200;

float ToFloat(int64_t nanoseconds) { return static_cast<float>(Seconds(nanoseconds)); }

}  // namespace

void StepTimer::Passed(uint32_t id, const Event& event) {
  if (open_phases_.empty() && event.site != 0) {
    KeepForStep(host_step_.points, {id, event.site, 0, event.time_ns});
  }
}

void StepTimer::Enqueued(uint32_t id, const Event& event, int32_t peer, int64_t group_size) {
  StepSummary& summary = host_step_.summary;
  summary.pattern += static_cast<uint32_t>(Mix(group_size << 8 | static_cast<uint8_t>(event.op)));
  summary.messages += IsPointToPoint(event.op);
  summary.has_collectives |= !IsPointToPoint(event.op);
  if (event.op == Op::kAllToAll) summary.exchanged_bytes += static_cast<float>(event.value);
  std::vector<int32_t>& partners = host_step_.partners;
  if (IsPointToPoint(event.op) && peer != kNoPeer && partners.size() < kMostPartners &&
      std::ranges::count(partners, peer) == 0) {
    partners.push_back(peer);
  }
  Passed(id, event);
}

void StepTimer::PhaseBegan(uint32_t id, const Event& event) {
  if (open_phases_.size() >= kMostPhases) return;
  const Point start{id, event.site, event.group, event.time_ns};
  open_phases_.push_back({start, static_cast<PhaseKind>(event.tag)});
  KeepForStep(host_step_.points, start);
}

void StepTimer::PhaseEnded(uint32_t id, const Event& event) {
  const auto found = std::ranges::find(open_phases_ | std::views::reverse, event.group,
                                       [](const Phase& open) { return open.start.phase; });
  if (found == open_phases_.rend()) return;
  const auto [start, kind] = *found;
  open_phases_.erase(std::next(found).base());
  const Point outer = open_phases_.empty() ? Point{.site = start.site} : open_phases_.back().start;
  KeepForStep(host_step_.points, {id, outer.site, outer.phase, event.time_ns});

  const Interval interval{start.time_ns, event.time_ns};
  if (kind == PhaseKind::kData) KeepForStep(host_step_.data, {start.id, interval});
  if (kind != PhaseKind::kUser) return;
  if (std::ranges::count(previous_labels_, start.phase) == 0) {
    host_step_.summary.in_new_phases += ToFloat(interval.length_ns());
  }
  if (labels_.size() < kMostPhases && std::ranges::count(labels_, start.phase) == 0) {
    labels_.push_back(start.phase);
  }
}

void StepTimer::GcPause(const Event& event) {
  KeepForStep(host_step_.gc, {event.seq, {event.time_ns - event.value, event.time_ns}});
}

void StepTimer::EndOnHost(uint32_t id, const Event& event, int64_t ordinal) {
  host_step_.id = id;
  host_step_.end_site = event.site;
  host_step_.on_device = (event.flags & kOnDevice) != 0;
  host_step_.summary.ordinal = ordinal;
  host_step_.summary.number = event.value;
  open_steps_.push_back(std::exchange(host_step_, {}));
  if (open_steps_.size() > kMostStepsOpen) open_steps_.pop_front();
  open_phases_.clear();
  previous_labels_ = std::exchange(labels_, {});
}

void StepTimer::Reached(uint32_t group, const Operation& operation, int64_t at_ns) {
  if (at_ns == 0) return waits_.Miss();
  waits_.Reached(group, operation, at_ns);
  if ((operation.flags & (kOnDevice | kSideStream)) == kOnDevice) {
    if (device_times_ns_.size() < kMostDeviceTimes) device_times_ns_[operation.id] = at_ns;
  }
}

void StepTimer::PointReached(uint32_t id, int64_t at_ns) {
  if (at_ns == 0) return;
  waits_.StepStreamMoved(at_ns);
  if (id != 0 && device_times_ns_.size() < kMostDeviceTimes) device_times_ns_[id] = at_ns;
}

void StepTimer::Abandon(uint32_t id) {
  const auto found = std::ranges::find(open_steps_, id, &Step::id);
  if (found != open_steps_.end()) found->abandoned = true;
}

std::optional<int64_t> StepTimer::TimeOf(const Step& step, uint32_t id, int64_t host_ns) const {
  if (!step.on_device) return host_ns;
  const auto found = device_times_ns_.find(id);
  return found == device_times_ns_.end() ? std::nullopt : std::optional(found->second);
}

// A device stands idle from when it gets to the start of a pause until the host ends that.
std::vector<Interval> StepTimer::Exposed(const Step& step, const std::vector<Pause>& pauses) const {
  std::vector<Interval> exposed;
  for (const auto& [id, interval] : pauses) {
    if (const std::optional<int64_t> begin_ns = TimeOf(step, id, interval.begin_ns)) {
      exposed.push_back({*begin_ns, interval.end_ns});
    }
  }
  return exposed;
}

void StepTimer::TimeParts(const Step& step, Interval span, const StepWaits::Waits& waits,
                          TimedStep& timed) const {
  Intervals taken;
  int64_t taken_ns = 0;
  const auto take = [&](const std::vector<Interval>& more) {
    taken.Add(more);
    const int64_t before_ns = std::exchange(taken_ns, taken.LengthWithin(span));
    return ToFloat(taken_ns - before_ns);
  };
  StepSummary& summary = timed.summary;
  summary.is_timed = 1;
  summary.collective_wait = take(waits.in_collectives);
  summary.message_wait = take(waits.in_messages);
  // Before the stretches are timed, since a collection falls wherever the counts run out.
  summary.gc = take(Exposed(step, step.gc));

  Point from{.site = previous_end_site_, .time_ns = span.begin_ns};
  const auto stretch_to = [&](Point to) {
    const Interval interval = Interval{from.time_ns, to.time_ns}.Within(span);
    timed.stretches.emplace_back(Stretch{from.phase, from.site, from.phase == 0 ? to.site : 0},
                                 ToFloat(interval.length_ns() - taken.LengthWithin(interval)));
    from = to;
  };
  for (Point point : step.points) {
    const std::optional<int64_t> time_ns = TimeOf(step, point.id, point.time_ns);
    // The end of a wait for data is not marked, and needs no mark: the device has nothing new.
    if (!time_ns && from.phase == 0) continue;
    point.time_ns = std::max(time_ns.value_or(point.time_ns), from.time_ns);
    stretch_to(point);
  }
  stretch_to({.site = step.end_site, .time_ns = span.end_ns});
  summary.data = take(Exposed(step, step.data));
}

std::optional<TimedStep> StepTimer::Close(uint32_t id, int64_t at_ns) {
  const auto found = std::ranges::find(open_steps_, id, &Step::id);
  if (found == open_steps_.end()) return std::nullopt;
  const bool follows_previous = found == open_steps_.begin() && previous_end_ns_ != 0;
  Step step = std::move(*found);
  open_steps_.erase(open_steps_.begin(), found + 1);
  const Interval span{std::exchange(previous_end_ns_, at_ns), at_ns};
  StepWaits::Waits waits = waits_.Close(span);

  std::optional<TimedStep> timed;
  if (follows_previous && span.length_ns() > 0) {
    timed = TimedStep{step.summary};
    timed->partners = std::move(step.partners);
    timed->saving = ToFloat(step.saving_ns);
    timed->summary.seconds = ToFloat(span.length_ns());
    // A save cannot simply be subtracted: part of it may be a wait for the device's own work.
    const bool has_saved = step.saving_ns > span.length_ns() / kNegligibleSavesInAStep;
    if (waits.is_whole && !has_saved) TimeParts(step, span, waits, *timed);
    if (waits.is_whole) timed->collectives = std::move(waits.collectives);
  }

  previous_end_site_ = step.end_site;
  device_times_ns_.clear();
  return timed;
}

}  // namespace stepwatch
