#include "analysis/speed/slowdowns.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "analysis/speed/costs.h"
#include "analysis/speed/places.h"
#include "analysis/speed/remedies.h"
#include "analysis/statistics.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

// By then the straggler detector has had its say.
constexpr size_t kStepsLeftToPeers = 96;
// The stragglers' part is an estimate, so what is left must be more than its error.
constexpr double kErrorOfExplained = 0.4;
// Any other process that starts on the host can add this much by a few of the scheduler's slices.
constexpr double kTimeSlicesSeconds = 0.015;

std::string Growth(const char* what, double before, double after) {
  return absl::StrCat(what, " takes ", Duration(Nanoseconds(after)), " a step, up from ",
                      Duration(Nanoseconds(before)));
}

// The ranks whose own time rose by at least half as much as any did.
Columns Risers(const StepTable& table, const Rise& rise) {
  std::vector<float> growths;
  for (size_t column = 0; column < table.columns.size(); ++column) {
    const double growth =
        table.MedianOwn(column, rise.latest) - table.MedianOwn(column, rise.before);
    growths.push_back(std::isnan(growth) ? 0 : static_cast<float>(growth));
  }
  const float most = std::ranges::max(growths);
  Columns risers;
  for (size_t column = 0; column < growths.size(); ++column) {
    if (2 * growths[column] >= most) risers.push_back(column);
  }
  return risers;
}

}  // namespace

Levels LevelsOf(const StepTable& table) {
  std::vector<float> seconds;
  std::vector<double> ordinals;
  for (const StepRow& row : table.rows) {
    seconds.push_back(row.seconds - row.explained);
    ordinals.push_back(static_cast<double>(row.ordinal));
  }
  return {seconds, std::move(ordinals)};
}

StepParts PartsOf(const StepTable& table, Steps steps, const Transfers& transfers) {
  const auto compute = [](const StepRow& row) {
    return std::max(row.seconds - row.waiting - row.data - row.gc, 0.0F);
  };
  const double waited = MeanOf(steps, &StepRow::waiting);
  StepParts parts{
      .compute = CappedMean(steps, compute),
      .data = MeanOf(steps, &StepRow::data),
      .gc = MeanOf(steps, &StepRow::gc),
      .communication = table.sees_all_ranks ? std::min(transfers.ExposedSeconds(steps), waited) : 0,
      .queued = MeanOf(steps, &StepRow::queued),
      .throttled = MeanOf(steps, &StepRow::throttled)};
  parts.waiting = waited - parts.communication;
  parts.seconds = parts.compute + parts.data + parts.gc + waited;
  return parts;
}

Finding DescribeGrowth(const StepParts& before, const StepParts& after, double factor,
                       std::string_view than) {
  const auto growth = [&](double StepParts::* part) { return after.*part - before.*part; };
  const auto work = [](const StepParts& parts) { return parts.compute + parts.data + parts.gc; };
  const double more_work = work(after) - work(before);
  // A pipeline's bubbles grow with its work.
  const double more_waiting = after.waiting - before.waiting * work(after) / work(before);
  const double more_transfer = growth(&StepParts::communication);

  Finding finding = OfTheJob("slowdown", "compute", 1 - 1 / factor);
  std::string because;
  const auto name = [&](const char* cause, const char* what, double StepParts::* part,
                        const char* advice) {
    finding.cause = cause;
    because = absl::StrCat(", because of ", what);
    finding.evidence.push_back(Growth(what, before.*part, after.*part));
    finding.advice = advice;
  };
  const double extra = more_work + std::max(more_transfer, 0.0) + std::max(more_waiting, 0.0);
  const Cause* cause = std::ranges::find_if(kCauses, [&](const Cause& known) {
    // A starved core delays the collectives' threads too.
    const bool is_of_cpu = known.name == std::string_view("cpu");
    return growth(known.of_job) >
           known.least_share * (is_of_cpu ? extra : std::max(more_work, extra / 2));
  });
  if (cause != std::end(kCauses)) {
    name(cause->name, cause->what, cause->of_job, cause->advice);
  } else if (more_transfer > std::max(more_work, more_waiting)) {
    finding.kind = "comm_bound";
    name("fall", "communication", &StepParts::communication,
         "check the network for congestion, errors or a link that fell back, and NCCL's log.");
  } else if (more_waiting > more_work) {
    name(
        "waiting", "waiting for other ranks", &StepParts::waiting,
        "look for work that has become uneven, slower messages between stages, or a slow rank on a "
        "node that this record lacks.");
  } else {
    finding.evidence.push_back(Growth("compute", before.compute, after.compute));
    finding.advice =
        "check what changed: batch or sequence sizes, memory pressure, something that grows with "
        "each step, or the GPUs' clocks and temperature.";
  }
  finding.id = IdOfJobFinding(finding);
  finding.summary = absl::StrFormat("steps take %.0f%% longer than %s%s", 100 * (factor - 1),
                                    std::string(than), because);
  finding.figures = {
      {"slowdown", factor - 1}, {"step_seconds", after.seconds}, {"usual_seconds", before.seconds}};
  return finding;
}

std::optional<Finding> DescribeRise(const StepTable& table, const Rise& rise,
                                    const Transfers& transfers) {
  StepParts before = PartsOf(table, table.At(rise.before), transfers);
  StepParts after = PartsOf(table, table.At(rise.latest), transfers);
  const double explained = MeanOf(table.At(rise.latest), &StepRow::explained) -
                           MeanOf(table.At(rise.before), &StepRow::explained);
  const double extra = before.seconds * (rise.factor - 1);
  if (extra < kErrorOfExplained * std::abs(explained) || !IsAboveJitter(table, extra) ||
      !Lasts(table, rise.after)) {
    return std::nullopt;
  }
  if (extra < kTimeSlicesSeconds && 2 * (after.queued - before.queued) > extra) return std::nullopt;
  after.waiting = std::max(after.waiting - explained, 0.0);
  Finding finding = DescribeGrowth(before, after, rise.factor, "they did");
  finding.step = table.rows[rise.after.begin].number;
  const bool is_ongoing = IsOngoing(table, rise.after);
  if (rise.is_gradual) finding.summary += "; they have slowed gradually";
  if (!is_ongoing) {
    finding.figures["until_step"] = static_cast<double>(table.rows[rise.after.end - 1].number);
    finding.summary = absl::StrCat(
        "until step ", table.rows[rise.after.end - 1].number, ", ",
        absl::StrReplaceAll(finding.summary,
                            {{"steps take", "steps took"}, {"have slowed", "slowed"}}));
  }
  finding.evidence.insert(
      finding.evidence.begin(),
      absl::StrCat(Duration(Nanoseconds(after.seconds)), " over ", StepSpan(table, rise.latest),
                   ", against ", Duration(Nanoseconds(before.seconds)), " over ",
                   StepSpan(table, rise.before)));

  if (table.UsualPattern(rise.before) != table.UsualPattern(rise.latest)) {
    finding.evidence.emplace_back(
        "the steps run other collectives than before, so the work itself has changed");
    finding.kind = "slowdown";
    finding.cause = "work";
    finding.id = IdOfJobFinding(finding);
    finding.advice = "nothing, if the batch size or the model was meant to change there.";
    return finding;
  }
  if (finding.kind == "comm_bound") {
    if (const auto slowed = transfers.MostSlowed(table.At(rise.before), table.At(rise.latest))) {
      finding.evidence.push_back(DescribeFall(slowed->usual, slowed->slow));
    }
    return finding;
  }
  const Columns risers = Risers(table, rise);
  if (risers.size() < table.columns.size() && finding.cause != "waiting") {
    finding.evidence.push_back("own time rose most on " + RankList(table.RanksOf(risers)));
  }
  if (2 * risers.size() <= table.columns.size() && is_ongoing &&
      rise.after.size() < kStepsLeftToPeers && table.roles.size() == 1) {
    return std::nullopt;
  }
  const Digest* rank = risers.empty() ? nullptr : table.columns[risers[0]].digest;
  if (rank != nullptr && is_ongoing && (finding.cause == "compute" || finding.cause == "data")) {
    LocateExcess(finding, *rank, PlacesOf(*rank, Period::kRecent),
                 PlacesOf(*rank, Period::kWholeRun));
  }
  return finding;
}

}  // namespace stepwatch
