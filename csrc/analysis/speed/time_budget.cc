#include "analysis/speed/time_budget.h"

#include <algorithm>
#include <cmath>

namespace stepwatch {
namespace {

struct Ending {
  bool is_standing = false;
  bool is_cut_short = false;
  std::optional<int64_t> ruined_from_step;
};

Ending EndingOf(const Verdict& verdict) {
  Ending ending;
  for (const Finding& finding : verdict.findings) {
    if (finding.kind == "numerics" || finding.cause == "silent") {
      if (finding.critical && finding.step) ending.ruined_from_step = finding.step;
    } else if (finding.cost == 1.0 && !finding.is_about_speed()) {
      ending.is_standing |= finding.kind != "preempted";
      ending.is_cut_short |= finding.critical;
    }
  }
  return ending;
}

// One rank may save for all, and some may not have heard of the last commit.
bool UsesCheckpointer(const Job& job) {
  return std::ranges::any_of(job.by_rank, [](const Digest* rank) {
    return rank != nullptr && (rank->checkpoints.saves > 0 || rank->checkpoints.committed);
  });
}

// The share of the training time that must be done again.
double LostShare(const Job& job, const Ending& ending) {
  double lost = 1;
  double ruined = 0;
  const bool commits = UsesCheckpointer(job);
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr || rank->save_stalls.training_ns <= 0) continue;
    const std::optional<Commit>& commit = rank->checkpoints.committed;
    const int64_t safe_ns = !commits ? rank->totals.saved_ns : commit ? commit->captured_ns : 0;
    const int64_t end_ns = rank->save_stalls.first_step_ns + rank->save_stalls.training_ns;
    const double training = Seconds(rank->save_stalls.training_ns) - rank->totals.saving;
    if (training > 0) lost = std::min(lost, Seconds(end_ns - safe_ns) / training);
    if (ending.ruined_from_step) {
      ruined = static_cast<double>(rank->step_number - *ending.ruined_from_step) /
               static_cast<double>(rank->steps - 1);
    }
  }
  return std::clamp(std::max(ending.is_cut_short ? lost : 0, ruined), 0.0, 1.0);
}

}  // namespace

// Each rank's times are on its own clock, and the job's are their means.
std::optional<TimeBudget> SplitWallTime(const Job& job, const Verdict& verdict) {
  const Ending ending = EndingOf(verdict);
  TimeBudget time;
  double ranks = 0;
  double training = 0;
  double saving = 0;
  double after = 0;
  double longest_saving = 0;
  double longest_last_save = 0;
  double quiet = HUGE_VAL;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    ++ranks;
    const StepTotals& totals = rank->totals;
    const SaveStalls& stalls = rank->save_stalls;
    // A rank that is gone keeps its device from other use until the job ends.
    const int64_t end_ns = std::max(ObservedNs(*rank), totals.began_ns);
    const int64_t first_ns = std::clamp(stalls.first_step_ns != 0 ? stalls.first_step_ns : end_ns,
                                        totals.began_ns, end_ns);
    const double stepping = Seconds(std::clamp<int64_t>(stalls.training_ns, 0, end_ns - first_ns));
    const double saves = std::min(totals.saving, stepping);
    time.startup += Seconds(first_ns - totals.began_ns);
    after += Seconds(end_ns - first_ns) - stepping;
    training += stepping;
    saving += saves;
    longest_saving = std::max(longest_saving, saves);
    if (stalls.first_step_ns != 0) {
      longest_last_save = std::max(longest_last_save, Seconds(stalls.pending_ns));
    }
    quiet = std::min(quiet, Seconds(QuietNs(*rank)));
    if (totals.sum.seconds > 0) {
      time.data += (stepping - saves) * totals.sum.data / totals.sum.seconds;
      time.waiting += (stepping - saves) * totals.sum.waiting / totals.sum.seconds;
    }
  }
  if (ranks == 0) return std::nullopt;
  for (double* sum : {&time.startup, &time.data, &time.waiting, &training, &saving, &after}) {
    *sum /= ranks;
  }
  time.wall = time.startup + training + after;

  // What the others wait for a rank that saves is the checkpoint's.
  const double for_savers = std::min(longest_saving - saving, time.waiting);
  time.checkpoints = saving + for_savers;
  time.waiting -= for_savers;
  if (verdict.profile) {
    const StepParts& step = verdict.profile->step;
    time.communication =
        std::min((training - time.checkpoints) * step.communication / step.seconds, time.waiting);
    time.waiting -= time.communication;
  }
  time.compute =
      std::max(training - time.checkpoints - time.data - time.communication - time.waiting, 0.0);

  const double lost = LostShare(job, ending);
  for (double* part : {&time.compute, &time.data, &time.communication, &time.waiting}) {
    time.lost_work += lost * *part;
    *part *= 1 - lost;
  }
  double& stood_in = after > 0 ? after : time.startup;
  time.hangs = ending.is_standing ? std::min(quiet, stood_in) : 0;
  stood_in -= time.hangs;
  const double last_save = std::min(longest_last_save, after);
  time.checkpoints += last_save;
  time.shutdown = after - last_save;
  return time;
}

LostWork WorkSinceCheckpoint(const Job& job, const Verdict& verdict) {
  Ending ending = EndingOf(verdict);
  ending.is_cut_short = true;
  const double share = LostShare(job, ending);
  int64_t steps = 0;
  int64_t next_step = 0;
  double training = 0;
  bool has_saved = false;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    steps = std::max(steps, rank->steps - rank->steps_ahead);
    next_step = std::max(next_step, rank->step_number - rank->steps_ahead);
    training = std::max(training, Seconds(rank->save_stalls.training_ns) - rank->totals.saving);
    has_saved |= rank->totals.saved_ns != 0;
  }
  LostWork lost{.seconds = share * training};
  if (share == 0) {
    lost.steps = 0;
  } else if (verdict.checkpoint) {
    const int64_t last_safe =
        std::min(verdict.checkpoint->step, ending.ruined_from_step.value_or(next_step) - 1);
    lost.steps = std::clamp<int64_t>(next_step - 1 - last_safe, 0, steps);
  } else if (!has_saved || UsesCheckpointer(job)) {
    lost.steps = steps;
  }
  return lost;
}

}  // namespace stepwatch
