#include "analysis/saves.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

// Pickling a tensor calls torch.save too, and is no checkpoint.
constexpr int64_t kShortestStallNs = 50 * kMillisecond;
// A first save is slow, and a short run says little about a long one.
constexpr int64_t kFewestStalls = 3;
constexpr int64_t kLeastTotalNs = 5 * kSecond;
constexpr double kLeastShare = 0.1;
constexpr double kSlowStorageFactor = 3;

double ShareOf(const SaveStalls& stalls) {
  if (stalls.count < kFewestStalls || stalls.total_ns < kLeastTotalNs) return 0;
  return Seconds(stalls.total_ns) / Seconds(std::max(stalls.training_ns, stalls.total_ns));
}

std::string Rate(double bytes_per_second) {
  return absl::StrFormat("%.1f MB/s", bytes_per_second / 1e6);
}

// A rank with little to write has a low rate too, so its writes must also account for the stalls.
void BlameSlowStorage(const Job& job, int64_t stalled_ns, Finding& finding) {
  std::vector<const Digest*> writers;
  std::vector<double> rates;
  std::vector<double> times;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr || !BytesPerSecond(rank->checkpoints)) continue;
    writers.push_back(rank);
    rates.push_back(*BytesPerSecond(rank->checkpoints));
    times.push_back(Seconds(rank->checkpoints.writing_ns));
  }
  if (writers.empty()) return;
  // Between two middle values, the faster one, so that one of two ranks can be slow.
  std::ranges::sort(rates, std::greater());
  std::ranges::sort(times);
  const double usual_rate = rates[(rates.size() - 1) / 2];
  const double usual_seconds = times[(times.size() - 1) / 2];
  for (const Digest* rank : writers) {
    const Checkpoints& written = rank->checkpoints;
    if (*BytesPerSecond(written) * kSlowStorageFactor < usual_rate &&
        Seconds(written.writing_ns) > kSlowStorageFactor * usual_seconds &&
        2 * written.writing_ns >= stalled_ns) {
      finding.ranks.push_back(rank->identity.rank);
    }
  }
  if (finding.ranks.empty()) return;
  const Checkpoints& first = job.Find(finding.ranks.front())->checkpoints;
  finding.cause = "storage";
  finding.evidence.push_back(absl::StrCat(
      RankList({finding.ranks.front()}), " writes ", Rate(*BytesPerSecond(first)), " against ",
      Rate(usual_rate), " on its peers; its slowest write took ", Duration(first.slowest_ns)));
  finding.advice = absl::StrCat("check the storage of ", RanksWithHosts(job, finding.ranks),
                                ", and the network on the way to it.");
}

}  // namespace

void CountSave(SaveStalls& stalls, uint32_t site, int64_t duration_ns) {
  if (duration_ns > stalls.pending_ns) stalls.pending_site = site;
  stalls.pending_ns += duration_ns;
}

void CountSavesOfStep(SaveStalls& stalls, int64_t now_ns) {
  const int64_t stalled_ns = std::exchange(stalls.pending_ns, 0);
  if (stalls.first_step_ns == 0) {
    stalls.first_step_ns = now_ns;
    return;
  }
  stalls.training_ns = now_ns - stalls.first_step_ns;
  if (stalled_ns < kShortestStallNs) return;
  ++stalls.count;
  stalls.total_ns += stalled_ns;
  if (stalled_ns > stalls.longest_ns) {
    stalls.longest_ns = stalled_ns;
    stalls.site = stalls.pending_site;
  }
}

// A rank hears of a commit only once it holds for all, and some may not have heard yet.
std::optional<Commit> LastCommit(const Job& job) {
  std::optional<Commit> last;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    const std::optional<Commit>& commit = rank->checkpoints.committed;
    if (commit && (!last || commit->step > last->step)) last = commit;
  }
  return last;
}

std::optional<double> BytesPerSecond(const Checkpoints& checkpoints) {
  if (checkpoints.bytes <= 0 || checkpoints.writing_ns <= 0) return std::nullopt;
  return static_cast<double>(checkpoints.bytes) / Seconds(checkpoints.writing_ns);
}

std::optional<Finding> FindCheckpointStall(const Job& job) {
  // The others wait for the rank that saves longest, so its share is the job's.
  const Digest* worst = nullptr;
  double share = kLeastShare;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr || ShareOf(rank->save_stalls) < share) continue;
    worst = rank;
    share = ShareOf(rank->save_stalls);
  }
  if (worst == nullptr) return std::nullopt;

  const SaveStalls& stalls = worst->save_stalls;
  Finding finding{
      .id = "checkpoint_stall", .kind = "checkpoint_stall", .cost = share, .cause = "blocking"};
  finding.summary = absl::StrFormat("blocking saves take %.0f%% of the run", 100 * share);
  AppendGain(finding);
  Locate(finding, *worst, SiteStack(*worst, stalls.site));
  finding.evidence.push_back(
      absl::StrCat(RankList({worst->identity.rank}), " spent ", Duration(stalls.total_ns), " of ",
                   Duration(stalls.training_ns), " in saves, over ", stalls.count,
                   " steps; the longest took ", Duration(stalls.longest_ns)));
  finding.figures = {{"stalled_seconds", Seconds(stalls.total_ns)},
                     {"longest_seconds", Seconds(stalls.longest_ns)}};
  finding.advice =
      worst->checkpoints.saves > 0
          ? "save less often or to faster storage, and do not wait() for a save in the loop."
          : "save with stepwatch.Checkpointer or stepwatch.async_save, which write in the "
            "background, or save less often.";
  BlameSlowStorage(job, stalls.total_ns, finding);
  return finding;
}

}  // namespace stepwatch
