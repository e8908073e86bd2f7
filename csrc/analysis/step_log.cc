#include "analysis/step_log.h"

#include <algorithm>

#include <cmath>
#include <functional>
#include <span>
#include <utility>

namespace stepwatch {
namespace {

constexpr size_t kRecentTimings = 64;
// Every rank's timings are read in each pass, so a large job keeps fewer.
constexpr int32_t kLargeJob = 1024;
constexpr size_t kRecentTimingsInALargeJob = 16;
constexpr size_t kMostStretches = 64;
constexpr float kStepsAveraged = 24;
constexpr double kUsualStepsInAStall = 3;

// Keeps the `recent` latest items whole, and up to twice as many older ones.
template <class T, class Key>
void Thin(std::vector<T>& items, uint32_t& thinning, size_t recent, Key key) {
  if (items.size() < 3 * recent) return;
  const auto dropped = [&](const T& item) {
    return !SurvivesThinning(std::invoke(key, item), thinning);
  };
  for (; thinning <= 64; ++thinning) {
    const auto older_end = items.end() - static_cast<ptrdiff_t>(recent);
    items.erase(std::remove_if(items.begin(), older_end, dropped), older_end);
    if (items.size() <= 2 * recent) return;
  }
}

void LogStretches(Digest& digest, const TimedStep& step) {
  std::vector<StretchTime>& known = digest.stretches;
  const float weight = 1 / std::min(kStepsAveraged, static_cast<float>(digest.totals.timed_steps));
  for (StretchTime& time : known) time.recent *= 1 - weight;
  for (const auto& [stretch, seconds] : step.stretches) {
    auto found = std::ranges::find(known, stretch, &StretchTime::stretch);
    if (found == known.end() && known.size() < kMostStretches) {
      found = known.insert(known.end(), {stretch});
    } else if (found == known.end()) {
      found = std::ranges::min_element(known, {}, &StretchTime::recent);
      if (found->recent > weight * seconds) continue;
      *found = {stretch};
    }
    found->recent += weight * seconds;
    found->total += seconds;
  }
}

void LogPartners(Partners& known, const std::vector<int32_t>& partners) {
  if (partners.empty()) return;
  std::vector<int32_t> recurring = partners;
  std::erase_if(recurring,
                [&](int32_t rank) { return std::ranges::count(known.latest, rank) == 0; });
  if (!recurring.empty()) known.recurring = std::move(recurring);
  known.latest = partners;
}

void AddToTotals(StepTotals& totals, const TimedStep& step) {
  const StepSummary& summary = step.summary;
  StepTotals::Parts& usual = totals.usual;
  StepTotals::Parts parts{std::max(summary.seconds - step.saving, 0.0F), summary.waiting(),
                          summary.data};
  const double most_usual = usual.seconds > 0 ? kUsualStepsInAStall * usual.seconds : parts.seconds;
  if (summary.is_timed != 0) {
    const double weight = 1 / std::min<double>(kStepsAveraged, ++totals.timed_steps);
    for (double StepTotals::Parts::* part :
         {&StepTotals::Parts::seconds, &StepTotals::Parts::waiting, &StepTotals::Parts::data}) {
      usual.*part += weight * (std::min(parts.*part, most_usual) - usual.*part);
    }
  } else if (usual.seconds > 0) {
    const double scale = std::min(parts.seconds, most_usual) / usual.seconds;
    const double stalled = std::max(parts.seconds - summary.in_new_phases - most_usual, 0.0);
    parts.waiting = scale * usual.waiting + stalled;
    parts.data = scale * usual.data;
  }
  totals.sum.seconds += parts.seconds;
  totals.sum.waiting += parts.waiting;
  totals.sum.data += parts.data;
}

void LogCollective(Digest& digest, const TimedCollective& collective, int64_t ordinal) {
  std::vector<TimingLog>& logs = digest.timing_logs;
  // All members must sort it alike, and their sizes may differ in these.
  const bool is_sized = collective.op != Op::kAllToAll && collective.op != Op::kOther;
  const auto size_class =
      static_cast<uint8_t>(is_sized ? std::ilogb(std::max(collective.timing.bytes, 1.0F)) : 0);
  auto log = std::ranges::find_if(logs, [&](const TimingLog& held) {
    return held.group == collective.group && held.op == collective.op &&
           held.size_class == size_class;
  });
  if (log == logs.end()) {
    if (logs.size() >= kMostTimingLogs) {
      logs.erase(std::ranges::min_element(logs, {}, &TimingLog::last_step));
    }
    log = logs.insert(logs.end(), {collective.group, collective.op, size_class});
    log->first_step = digest.totals.timed_steps;
  }
  log->last_step = digest.totals.timed_steps;
  ++log->count;
  Timing timing = collective.timing;
  timing.ordinal = static_cast<uint32_t>(ordinal);
  KeepTiming(*log, timing, digest.identity.world_size);
}

}  // namespace

void KeepTiming(TimingLog& log, const Timing& timing, int32_t world_size) {
  log.timings.push_back(timing);
  Thin(log.timings, log.thinning,
       world_size > kLargeJob ? kRecentTimingsInALargeJob : kRecentTimings, &Timing::seq);
}

void KeepStep(Digest& digest, const StepSummary& summary, size_t recent) {
  digest.summaries.push_back(summary);
  Thin(digest.summaries, digest.thinning, recent, &StepSummary::ordinal);
}

void LogStep(Digest& digest, const TimedStep& step) {
  const StepSummary& summary = step.summary;
  KeepStep(digest, summary, kRecentSteps);
  for (const TimedCollective& collective : step.collectives) {
    LogCollective(digest, collective, summary.ordinal);
  }
  LogPartners(digest.step_partners, step.partners);
  AddToTotals(digest.totals, step);
  if (summary.is_timed != 0) LogStretches(digest, step);
}

void LogCpuDelays(Digest& digest, const CpuDelays& delays) {
  const auto first = std::ranges::lower_bound(digest.summaries, digest.totals.next_cpu_ordinal, {},
                                              &StepSummary::ordinal);
  const std::span<StepSummary> steps(first, digest.summaries.end());
  if (steps.empty() && !digest.summaries.empty()) return;
  const std::optional<CpuDelays> before = std::exchange(digest.cpu_delays, delays);
  if (steps.empty()) return;
  digest.totals.next_cpu_ordinal = steps.back().ordinal + 1;
  if (!before) return;
  double seconds = 0;
  for (const StepSummary& step : steps) seconds += step.seconds;
  // Throttled time is summed over cores, so it can exceed the time that has passed.
  const auto share = [&](int64_t CpuDelays::* total) {
    return static_cast<float>(
        std::clamp(Seconds(delays.*total - *before.*total) / seconds, 0., 1.));
  };
  for (StepSummary& step : steps) {
    step.queued = share(&CpuDelays::queued_ns) * step.seconds;
    step.throttled = share(&CpuDelays::throttled_ns) * step.seconds;
  }
}

}  // namespace stepwatch
