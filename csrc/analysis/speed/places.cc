#include "analysis/speed/places.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr double kLeastShareOfExcess = 0.6;
constexpr double kShareOfAWholeStep = 0.85;

// Empty if nothing is known of it.
std::string WordsFor(const Digest& rank, const Stretch& stretch) {
  const auto place = [&](uint32_t site) {
    const std::optional<Frame> frame = UserFrame(rank, SiteStack(rank, site));
    return frame ? Place(*frame) : "";
  };
  std::string from = place(stretch.from);
  const std::string to = place(stretch.to);
  if (const Label* label = ById(rank.labels, stretch.phase)) {
    return absl::StrCat("phase \"", label->text, "\"", from.empty() ? "" : ", from ", from);
  }
  if (from == to) return from;
  if (to.empty()) return absl::StrCat("between ", from, " and the end of the step");
  return absl::StrCat("between ", from.empty() ? "the end of the step before" : from, " and ", to);
}

}  // namespace

PlaceTimes PlacesOf(const Digest& rank, Period period) {
  PlaceTimes places;
  const auto steps = static_cast<double>(std::max<int64_t>(rank.totals.timed_steps, 1));
  for (const auto& [stretch, recent, total] : rank.stretches) {
    PlaceTime& place = places[WordsFor(rank, stretch)];
    place.seconds += period == Period::kRecent ? recent : total / steps;
    place.stack = SiteStack(rank, stretch.to != 0 ? stretch.to : stretch.from);
  }
  return places;
}

void LocateExcess(Finding& finding, const Digest& rank, const PlaceTimes& now,
                  const PlaceTimes& usual) {
  const PlaceTimes::value_type* worst = nullptr;
  double most = 0;
  double sum = 0;
  double in_all = 0;
  for (const auto& entry : now) {
    const auto before = usual.find(entry.first);
    const double excess =
        entry.second.seconds - (before == usual.end() ? 0 : before->second.seconds);
    in_all += entry.second.seconds;
    sum += std::max(excess, 0.0);
    if (excess > most) std::tie(worst, most) = std::pair(&entry, excess);
  }
  if (worst == nullptr || worst->first.empty()) return;
  // A slow device slows all places alike, and the longest then holds most of the excess.
  const bool is_whole_step =
      worst->second.seconds > kShareOfAWholeStep * in_all && 2 * most < worst->second.seconds;
  if (most < kLeastShareOfExcess * sum || is_whole_step) {
    finding.evidence.emplace_back("no one phase or call holds the extra time");
    return;
  }
  Locate(finding, rank, worst->second.stack);
  finding.at = absl::StrFormat("%s (%.0f%% of the extra time)", worst->first, 100 * most / sum);
}

void LocatePhase(Finding& finding, const Digest& rank, std::string_view name) {
  double most = 0;
  for (const StretchTime& time : rank.stretches) {
    const Label* label = ById(rank.labels, time.stretch.phase);
    if (label == nullptr || label->text != name || time.total <= most) continue;
    most = time.total;
    Locate(finding, rank, SiteStack(rank, time.stretch.from));
  }
}

}  // namespace stepwatch
