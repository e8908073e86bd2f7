#include "analysis/speed/baseline.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "analysis/speed/places.h"
#include "analysis/speed/slowdowns.h"
#include "analysis/speed/step_table.h"
#include "analysis/speed/transfers.h"
#include "analysis/statistics.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr double kRequiredZ = 4.5;
constexpr double kLeastShareOfStep = 0.01;
constexpr double kLeastTransferChange = 0.2;
constexpr size_t kMostOfAKind = 8;
constexpr double kLeastSeconds = 1e-3;

constexpr std::pair<const char*, double StepParts::*> kParts[] = {
    {"compute", &StepParts::compute},
    {"waiting for data", &StepParts::data},
    {"garbage collection", &StepParts::gc},
    {"communication", &StepParts::communication},
    {"waiting for other ranks", &StepParts::waiting},
    {"waiting for a CPU core", &StepParts::queued},
    {"throttling by a CPU quota", &StepParts::throttled}};

double Size(const Change& change) { return std::abs(change.now - change.baseline); }

void AddLargest(std::vector<Change> some, double least, std::vector<Change>& changes) {
  std::erase_if(some, [&](const Change& change) { return !(Size(change) >= least); });
  std::ranges::stable_sort(some, std::greater(), Size);
  some.resize(std::min(some.size(), kMostOfAKind));
  std::ranges::move(some, std::back_inserter(changes));
}

std::map<std::string, double> OwnTimesByRole(const Verdict& verdict) {
  std::map<std::string, double> times;
  for (const RoleScores& role : verdict.roles) {
    std::vector<float> own;
    for (const RankScore& score : role.ranks) {
      if (score.own_seconds > 0) own.push_back(static_cast<float>(score.own_seconds));
    }
    times[role.name] = Median(own);
  }
  return times;
}

// Those that hold a step up longest come first.
std::vector<std::pair<const Transfer*, const Transfer*>> PairTransfers(const Verdict& baseline,
                                                                       const Verdict& verdict) {
  const auto key = [](const Transfer& transfer) {
    return std::tuple(transfer.group, transfer.members.At(0), transfer.op, transfer.size_class);
  };
  std::map<decltype(key(Transfer{})), const Transfer*> before;
  for (const Transfer& transfer : baseline.transfers) before[key(transfer)] = &transfer;
  std::vector<std::pair<const Transfer*, const Transfer*>> pairs;
  for (const Transfer& now : verdict.transfers) {
    if (const auto then = before.find(key(now)); then != before.end()) {
      pairs.emplace_back(then->second, &now);
    }
  }
  std::ranges::stable_sort(pairs, std::greater(), [](const auto& pair) {
    return pair.second->exposed - pair.first->exposed;
  });
  return pairs;
}

std::vector<Change> ListChanges(const Verdict& baseline, const Verdict& verdict) {
  const Profile& then = *baseline.profile;
  const Profile& now = *verdict.profile;
  const double least = kLeastShareOfStep * then.step.seconds;
  std::vector<Change> changes = {{"step", then.step.seconds, now.step.seconds}};
  std::vector<Change> parts;
  for (const auto& [what, part] : kParts) parts.push_back({what, then.step.*part, now.step.*part});
  AddLargest(parts, least, changes);

  std::vector<Change> roles;
  const std::map<std::string, double> own_then = OwnTimesByRole(baseline);
  for (const auto& [name, seconds] : OwnTimesByRole(verdict)) {
    if (own_then.size() > 1 && own_then.contains(name)) {
      roles.push_back(
          {absl::StrCat("own time of role \"", name, "\""), own_then.at(name), seconds});
    }
  }
  AddLargest(roles, least, changes);

  std::vector<Change> places;
  for (const auto& [words, place] : now.places) {
    // An edit moves lines, so a place that the baseline lacks need not be new work.
    if (!words.empty() && then.places.contains(words)) {
      places.push_back({words, then.places.at(words).seconds, place.seconds});
    }
  }
  AddLargest(places, least, changes);

  std::vector<Change> transfers;
  for (const auto& [before, after] : PairTransfers(baseline, verdict)) {
    if (before->durations && after->durations &&
        std::abs(after->durations->p50 / before->durations->p50 - 1) >= kLeastTransferChange) {
      transfers.push_back(
          {"each " + Describe(*after), before->durations->p50, after->durations->p50});
    }
  }
  AddLargest(transfers, least / 10, changes);
  return changes;
}

double ShareOfRun(const Finding& finding, const Profile& run) {
  const auto until = finding.figures.find("until_step");
  const double last =
      until != finding.figures.end() ? until->second : static_cast<double>(run.last_step);
  const double steps = last - static_cast<double>(finding.step.value_or(run.first_step));
  return std::clamp(
      steps / static_cast<double>(std::max<int64_t>(run.last_step - run.first_step, 1)), 0.0, 1.0);
}

// The seconds of a step that the run's findings of speed account for.
double Explained(const Verdict& verdict) {
  double share = 0;
  for (const Finding& finding : verdict.findings) {
    const bool is_of_steps = finding.is_about_speed() && finding.kind != "checkpoint_stall";
    // That one says only that transfers are long, and not that they should be shorter.
    if (is_of_steps && finding.cause != "exposed") {
      share += finding.cost.value_or(0) * ShareOfRun(finding, *verdict.profile);
    }
  }
  return std::min(share, 1.0) * verdict.profile->step.seconds;
}

}  // namespace

void CompareWithBaseline(const Job& job, const Verdict& baseline, int32_t baseline_size,
                         Verdict& verdict) {
  if (!baseline.profile || !verdict.profile) {
    verdict.notes.push_back(absl::StrCat(
        "Not enough data to compare with the baseline: ", verdict.profile ? "it" : "this run",
        " has fewer than ", kFewestStepsCompared, " timed steps."));
    return;
  }
  verdict.changes = ListChanges(baseline, verdict);
  if (baseline_size != job.size()) {
    verdict.notes.push_back(absl::StrCat("The baseline has ", baseline_size,
                                         " ranks and this run has ", job.size(),
                                         ", so a difference in speed is no finding."));
    return;
  }
  const Profile& then = *baseline.profile;
  const Profile& now = *verdict.profile;
  const double extra = now.step.seconds - then.step.seconds;
  const double least = std::max(LeastSlowdown(job.limits.straggler_threshold),
                                kRequiredZ * std::hypot(then.error, now.error));
  if (extra < std::max(least * then.step.seconds, kLeastSeconds) ||
      2 * (Explained(verdict) - Explained(baseline)) > extra)
    return;

  Finding finding =
      DescribeGrowth(then.step, now.step, now.step.seconds / then.step.seconds, "in the baseline");
  finding.id += "-baseline";
  finding.evidence.insert(finding.evidence.begin(),
                          absl::StrCat(Duration(Nanoseconds(now.step.seconds)), " a step against ",
                                       Duration(Nanoseconds(then.step.seconds))));
  const auto pairs = PairTransfers(baseline, verdict);
  if (finding.kind == "comm_bound" && !pairs.empty()) {
    finding.evidence.push_back(DescribeFall(*pairs.front().first, *pairs.front().second));
    std::erase_if(verdict.findings, [](const Finding& other) { return other.cause == "exposed"; });
  }
  const bool has_same_places = std::ranges::equal(
      then.places, now.places, {}, &PlaceTimes::value_type::first, &PlaceTimes::value_type::first);
  const auto rank =
      std::ranges::find_if(job.by_rank, [](const Digest* digest) { return digest != nullptr; });
  if (has_same_places && (finding.cause == "compute" || finding.cause == "data")) {
    LocateExcess(finding, **rank, now.places, then.places);
  }
  AppendGain(finding);
  verdict.findings.push_back(std::move(finding));
}

}  // namespace stepwatch
