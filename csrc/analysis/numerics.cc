#include "analysis/numerics.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "analysis/saves.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

// How long a finding waits for the losses of the other ranks.
constexpr int64_t kPatienceNs = 10 * kSecond;
constexpr size_t kFirstShown = 3;
constexpr size_t kLatestShown = 3;

using Episodes = std::vector<LossEpisode> Losses::*;
using Reporters = std::vector<const Digest*>;  // the ranks that give losses

struct Part {
  const Digest* rank;
  const LossEpisode* episode;
};

// Episodes that overlap, of any ranks.
struct Incident {
  std::vector<Part> parts;  // the first to be confirmed comes first
  LossPosition first;
  LossPosition last;
  std::optional<LossPosition> ended;
  int64_t times = 1;

  const LossEpisode& lead() const { return *parts.front().episode; }
};

std::vector<Incident> IncidentsOf(const Reporters& reporters, Episodes episodes) {
  std::vector<Part> parts;
  for (const Digest* rank : reporters) {
    for (const LossEpisode& episode : rank->losses.*episodes) parts.push_back({rank, &episode});
  }
  std::ranges::stable_sort(parts, {}, [](const Part& part) { return part.episode->confirmed; });
  std::vector<Incident> incidents;
  for (const Part& part : parts) {
    const LossEpisode& episode = *part.episode;
    const auto has_ended = [&](const Incident& incident) {
      return incident.ended && *incident.ended <= episode.confirmed;
    };
    if (incidents.empty() || has_ended(incidents.back())) {
      incidents.push_back({.first = episode.first, .last = episode.last, .ended = episode.ended});
    }
    Incident& incident = incidents.back();
    incident.parts.push_back(part);
    incident.first = std::min(incident.first, episode.first);
    incident.last = std::max(incident.last, episode.last);
    incident.times = std::max(incident.times, episode.times);
    incident.ended =
        incident.ended && episode.ended ? std::max(incident.ended, episode.ended) : std::nullopt;
  }
  return incidents;
}

// Whether all of the rank's losses up to that step are in. A step may have several.
bool HasPassed(const Digest& rank, LossPosition position) {
  const LossPosition latest = rank.losses.latest;
  return latest > position ||
         (latest == position && rank.step_number - rank.steps_ahead > position.step);
}

bool IsOver(const Digest& rank) { return rank.exit || rank.teardown; }

// Until then a peer may turn out to have gone as early, or earlier.
bool AwaitsPeers(const Reporters& reporters, const Incident& incident, int64_t further_steps) {
  const auto& [first_rank, lead] = incident.parts.front();
  if (first_rank->tick.now_ns - lead->confirmed_ns > kPatienceNs) return false;
  const LossPosition due{lead->confirmed.rewinds, lead->confirmed.step + further_steps};
  return std::ranges::any_of(reporters, [&](const Digest* rank) {
    return rank != first_rank && !IsOver(*rank) && !HasPassed(*rank, due);
  });
}

// Whether the rank is known to have had only finite losses in that step, or in the next with any.
bool StayedFinite(const Digest& rank, LossPosition position) {
  for (const LossEpisode& episode : rank.losses.not_finite) {
    if (episode.last >= position) return episode.before >= position;
  }
  return HasPassed(rank, position);
}

Finding Begin(const Incident& incident, const char* what) {
  const LossPosition position = incident.lead().confirmed;
  Finding finding{.id = absl::StrCat("numerics-", what, "-step", position.step),
                  .kind = "numerics",
                  .step = incident.first.step};
  if (position.rewinds > 0) absl::StrAppend(&finding.id, "-rewind", position.rewinds);
  if (incident.times > 1) {
    finding.evidence.push_back(absl::StrCat("this stands for at least ", incident.times,
                                            " such stretches, up to step ", incident.last.step));
  }
  return finding;
}

std::string Whose(const Job& job, const Finding& finding) {
  return finding.ranks.empty() ? "the loss" : "the loss of " + RanksWithHosts(job, finding.ranks);
}

std::string HowToResume(const Job& job, const Incident& incident) {
  const std::optional<Commit> commit = LastCommit(job);
  if (!commit) return "stop the job, and resume from a checkpoint from before that step.";
  // Only a rank's own clock says what came first.
  const auto came_after = [&](const Part& part) {
    const std::optional<Commit>& own = part.rank->checkpoints.committed;
    const bool has_heard = own && own->path == commit->path;
    return has_heard ? own->captured_ns > part.episode->given_ns
                     : commit->step >= part.episode->first.step;
  };
  if (std::ranges::none_of(incident.parts, came_after)) {
    return absl::StrCat("stop the job, and resume from the checkpoint of step ", commit->step,
                        ", which is from before.");
  }
  return absl::StrCat("stop the job. The latest checkpoint, of step ", commit->step,
                      ", came after: resume from the last one before, which Checkpointer keeps, "
                      "with load(state, step=...).");
}

void NameWhoWentFirst(const Job& job, const Reporters& reporters, const Ranks& first,
                      LossPosition position, Finding& finding) {
  Ranks finite;
  Ranks unknown;
  for (const Digest* rank : reporters) {
    if (std::ranges::binary_search(first, rank->identity.rank)) continue;
    (StayedFinite(*rank, position) ? finite : unknown).push_back(rank->identity.rank);
  }
  if (!finite.empty()) {
    finding.evidence.push_back(absl::StrCat("it was still finite on ", RankList(finite)));
  } else if (job.size() > 1) {
    finding.evidence.push_back(absl::StrCat("in that step it went on ", RankList(first)));
  }
  if (!unknown.empty()) {
    finding.evidence.push_back(absl::StrCat("that step's loss is unknown on ", RankList(unknown)));
  }
  if (!finite.empty() || job.size() == 1) {
    finding.ranks = first;
    finding.suspects = unknown;
  } else if (!unknown.empty()) {
    finding.suspects = first;
  }
}

std::optional<Finding> JudgeNotFinite(const Job& job, const Reporters& reporters,
                                      const Incident& incident) {
  Ranks first;
  bool is_nan = false;
  for (const auto& [rank, episode] : incident.parts) {
    if (episode->first != incident.first) continue;
    first.push_back(rank->identity.rank);
    is_nan |= std::isnan(episode->value);
  }
  Finding finding = Begin(incident, "not-finite");
  finding.cause = is_nan ? "nan" : "infinite";
  NameWhoWentFirst(job, reporters, first, incident.first, finding);
  if (std::isfinite(incident.lead().usual)) {
    finding.evidence.push_back(absl::StrFormat("the loss before it was %.4g on %s",
                                               incident.lead().usual, RankList({first.front()})));
  }
  finding.summary = absl::StrCat(Whose(job, finding), " went ", is_nan ? "NaN" : "infinite");
  const char* where_to_look =
      finding.ranks.empty() || job.size() == 1
          ? "Check the learning rate, the precision, and the data of that step and the one before."
          : "Check that rank's batch in that step, and its device if the batch is sound.";
  if (incident.ended) {
    absl::StrAppend(&finding.summary, ", and was finite again at step ", incident.ended->step);
    finding.advice = absl::StrCat(
        "nothing, if the job skips such steps, as fp16 loss scaling does. ", where_to_look);
  } else {
    finding.critical = true;
    finding.cost = 1;
    finding.advice = absl::StrCat(HowToResume(job, incident), " ", where_to_look);
  }
  return finding;
}

std::optional<Finding> JudgeSpike(const Job& job, const Reporters& reporters,
                                  const Incident& incident) {
  const auto ranks_where = [&](auto predicate) {
    Ranks ranks;
    for (const auto& [rank, episode] : incident.parts) {
      if (predicate(*episode)) ranks.push_back(rank->identity.rank);
    }
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    return ranks;
  };
  const Ranks spiked = ranks_where([](const LossEpisode&) { return true; });
  const Ranks sheer = ranks_where([](const LossEpisode& episode) { return episode.is_sheer; });
  // Ranks share their weights and not their batches, so a spike of few is mostly noise. A constant,
  // as the early stages of a pipeline return, has no vote.
  const auto voters =
      std::ranges::count_if(reporters, [](const Digest* rank) { return rank->losses.varies; });
  const bool is_common = 2 * std::ssize(spiked) > voters;
  if (!is_common && sheer.empty()) return std::nullopt;

  Finding finding = Begin(incident, "spike");
  finding.cause = "spike";
  if (2 * spiked.size() <= reporters.size() || job.size() == 1) {
    finding.ranks = is_common ? spiked : sheer;
  }
  const auto& [rank, peak] = *std::ranges::max_element(
      incident.parts, {}, [](const Part& part) { return part.episode->value; });
  finding.summary = absl::StrFormat("%s spiked from about %.4g to %.4g", Whose(job, finding),
                                    peak->usual, peak->value);
  finding.evidence.push_back(absl::StrCat("it was far above its recent past on ", RankList(spiked),
                                          ", up to step ", incident.last.step, "; the peak was on ",
                                          RankList({rank->identity.rank})));
  finding.figures = {{"usual", peak->usual}, {"peak", peak->value}};
  finding.advice =
      "check the data and the learning rate at that step. If the loss does not come back, resume "
      "from an earlier checkpoint and skip those batches.";
  return finding;
}

}  // namespace

std::vector<Finding> FindNumerics(const Job& job, bool only_ongoing) {
  Reporters reporters;
  Reporters expected;  // also those whose first loss may be on its way
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    if (rank->losses.count > 0) reporters.push_back(rank);
    if (rank->losses.count > 0 || rank->steps <= rank->steps_ahead) expected.push_back(rank);
  }
  std::vector<Finding> findings;
  const auto add = [&](Episodes episodes, int64_t further_steps, auto judge) {
    std::vector<Finding> found;
    for (const Incident& incident : IncidentsOf(reporters, episodes)) {
      if (only_ongoing && (incident.ended || AwaitsPeers(expected, incident, further_steps))) {
        continue;
      }
      if (auto finding = judge(job, reporters, incident)) found.push_back(std::move(*finding));
    }
    if (found.size() > kFirstShown + kLatestShown) {
      found[kFirstShown - 1].evidence.push_back(absl::StrCat(
          "at least ", found.size() - kFirstShown - kLatestShown, " later ones are not shown"));
      found.erase(found.begin() + kFirstShown, found.end() - kLatestShown);
    }
    std::ranges::move(found, std::back_inserter(findings));
  };
  add(&Losses::not_finite, 0, JudgeNotFinite);
  add(&Losses::spikes, kStepsOfASpike - 1, JudgeSpike);
  std::ranges::stable_partition(findings, &Finding::critical);
  return findings;
}

}  // namespace stepwatch
