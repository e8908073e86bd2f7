#include "analysis/stragglers.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "analysis/roles.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr size_t kLiveSteps = 256;
// Below these, a difference is the operating system's jitter or a passing hiccup.
constexpr double kLeastExcessSeconds = 1e-3;
constexpr double kLeastOngoingSeconds = 2;
constexpr double kLeastPastSeconds = 10;

// A role's step summaries, lined up by ordinal. Null where a rank has none.
struct StepTable {
  size_t ranks = 0;
  std::vector<const StepSummary*> cells;

  size_t steps() const { return cells.size() / ranks; }
  const StepSummary* At(size_t step, size_t rank) const { return cells[step * ranks + rank]; }
};

StepTable LineUp(const Job& job, const Ranks& ranks, size_t most_steps) {
  const auto latest = [&](int32_t rank) {
    const std::span<const StepSummary> all = job.Find(rank)->summaries;
    return all.last(std::min(all.size(), most_steps));
  };
  std::map<int64_t, size_t> rows;
  for (const int32_t rank : ranks) {
    for (const StepSummary& summary : latest(rank)) {
      if (summary.collective_wait_ns >= 0) rows.emplace(summary.ordinal, 0);
    }
  }
  size_t next = 0;
  for (auto& [ordinal, row] : rows) row = next++;
  StepTable table{ranks.size(), std::vector<const StepSummary*>(rows.size() * ranks.size())};
  for (size_t column = 0; column < ranks.size(); ++column) {
    for (const StepSummary& summary : latest(ranks[column])) {
      if (summary.collective_wait_ns < 0) continue;
      table.cells[rows[summary.ordinal] * ranks.size() + column] = &summary;
    }
  }
  return table;
}

// The rank that came last to the collectives waited for nobody, so its time in them is the cost
// of the transfer. Only what exceeds that was spent waiting for others.
OwnTimes OwnTimesOf(const StepTable& table) {
  OwnTimes times{table.steps(), table.ranks, std::vector<double>(table.cells.size())};
  for (size_t step = 0; step < times.steps; ++step) {
    int64_t transfer_ns = INT64_MAX;
    for (size_t rank = 0; rank < times.ranks; ++rank) {
      if (const StepSummary* cell = table.At(step, rank)) {
        transfer_ns = std::min(transfer_ns, cell->collective_wait_ns);
      }
    }
    for (size_t rank = 0; rank < times.ranks; ++rank) {
      if (const StepSummary* cell = table.At(step, rank)) {
        const int64_t held_up_ns = cell->collective_wait_ns - transfer_ns + cell->message_wait_ns;
        times.At(step, rank) = Seconds(cell->duration_ns - held_up_ns);
      }
    }
  }
  return times;
}

double ExcessSeconds(const SlowRank& slow) {
  return slow.own_seconds * (1 - 1 / (1 + slow.slowdown));
}

// How much more than its peers the rank spent on one part of the step.
double ExcessIn(const StepTable& table, const SlowRank& slow, int64_t StepSummary::* part) {
  constexpr size_t kPeersSampled = 16;
  std::vector<double> own;
  std::vector<double> peers;
  for (size_t step = slow.first_step; step < slow.end_step; ++step) {
    for (size_t rank = 0; rank < table.ranks; rank += 1 + table.ranks / kPeersSampled) {
      const StepSummary* cell = table.At(step, rank);
      if (cell != nullptr && rank != slow.rank) peers.push_back(static_cast<double>(cell->*part));
    }
    if (const StepSummary* cell = table.At(step, slow.rank)) {
      own.push_back(static_cast<double>(cell->*part));
    }
  }
  return (Median(own) - Median(peers)) / kSecond;
}

Finding Describe(const SlowRank& slow, int32_t rank, const std::string& who,
                 const std::string& role, size_t role_size) {
  Finding finding{.id = absl::StrCat("straggler-", rank),
                  .kind = "straggler",
                  .ranks = {rank},
                  .cause = "compute"};
  finding.summary = absl::StrFormat("%s %s %.0f%% slower than its peers", who,
                                    slow.ongoing ? "is" : "was", 100 * slow.slowdown);
  finding.evidence = {
      absl::StrCat("own time ", Duration(Nanoseconds(slow.own_seconds)), " a step against ",
                   Duration(Nanoseconds(slow.own_seconds - ExcessSeconds(slow))), ", over ",
                   slow.end_step - slow.first_step, " steps"),
      absl::StrFormat("z-score %.1f; own time has a CV of %.1f%% among the %d ranks of role \"%s\"",
                      slow.z_score, 100 * slow.cv, role_size, role)};
  finding.figures = {{"slowdown", slow.slowdown},
                     {"z_score", slow.z_score},
                     {"cv", slow.cv},
                     {"own_seconds", slow.own_seconds}};
  finding.advice =
      "check whether it does extra work; if not, check its GPU's clocks and what else runs on its "
      "host.";
  return finding;
}

Finding DescribeInJob(const Job& job, const RoleMembers& role, const StepTable& table,
                      const SlowRank& slow) {
  const int32_t rank = role.ranks[slow.rank];
  Finding finding = Describe(slow, rank, RanksWithHosts(job, {rank}), role.name, role.ranks.size());
  finding.step = table.At(slow.first_step, slow.rank)->number;
  if (!slow.ongoing) {
    absl::StrAppend(&finding.summary, ", until step ",
                    table.At(slow.end_step - 1, slow.rank)->number);
  }
  const auto blame = [&](int64_t StepSummary::* part, const char* cause, const char* what,
                         const char* advice) {
    const double excess = ExcessIn(table, slow, part);
    if (!(excess > ExcessSeconds(slow) / 2)) return false;
    finding.cause = cause;
    finding.evidence.push_back(
        absl::StrCat(what, " takes ", Duration(Nanoseconds(excess)), " more a step"));
    finding.advice = advice;
    return true;
  };
  if (!blame(&StepSummary::gc_ns, "gc", "garbage collection",
             "call gc.freeze() after start-up, or collect at the same step on all ranks.")) {
    blame(&StepSummary::data_ns, "data", "waiting for data",
          "check that rank's shard, storage and loader workers.");
  }
  return finding;
}

bool Lasts(const SlowRank& slow, size_t steps) {
  const size_t slow_steps = slow.end_step - slow.first_step;
  const double seconds = static_cast<double>(slow_steps) * slow.own_seconds;
  return 2 * slow_steps > steps ||
         seconds >= (slow.ongoing ? kLeastOngoingSeconds : kLeastPastSeconds);
}

void WorstFirst(std::vector<Finding>& findings) {
  std::ranges::stable_sort(findings, std::greater(),
                           [](const Finding& finding) { return finding.figures.at("slowdown"); });
}

}  // namespace

void AddStragglers(const Job& job, bool only_ongoing, Verdict& verdict) {
  std::vector<Finding> findings;
  Ranks alone;
  Ranks too_short;
  for (const RoleMembers& role : InferRoles(job)) {
    const StepTable table = LineUp(job, role.ranks, only_ongoing ? kLiveSteps : SIZE_MAX);
    const Comparison comparison = CompareRanks(OwnTimesOf(table), job.limits.straggler_threshold);
    RoleScores& scores = verdict.roles.emplace_back(RoleScores{role.name, {}, comparison.cv});
    for (size_t i = 0; i < role.ranks.size(); ++i) {
      scores.ranks.push_back({role.ranks[i], comparison.own_seconds[i], comparison.z_scores[i]});
      if (!comparison.z_scores[i]) {
        (role.ranks.size() == 1 ? alone : too_short).push_back(role.ranks[i]);
      }
    }
    for (const SlowRank& slow : comparison.slow) {
      // The monitor cannot know that a short run is nearly over, so it waits for the evidence.
      const bool lasts = Lasts(slow, only_ongoing ? SIZE_MAX : table.steps());
      if (lasts && (slow.ongoing || !only_ongoing) && ExcessSeconds(slow) >= kLeastExcessSeconds) {
        findings.push_back(DescribeInJob(job, role, table, slow));
      }
    }
  }
  WorstFirst(findings);
  std::ranges::move(findings, std::back_inserter(verdict.findings));
  if (!alone.empty() && job.size() > 1) {
    verdict.notes.push_back(
        absl::StrCat("Speed not compared for ", RankList(alone),
                     ": no other rank has the same role (see stepwatch.set_role)."));
  }
  if (!too_short.empty()) {
    verdict.notes.push_back(absl::StrCat("Speed not compared for ", RankList(too_short),
                                         ": fewer than ", kFewestStepsCompared,
                                         " steps were timed."));
  }
}

std::vector<Finding> FindStragglers(const OwnTimes& times, const std::vector<std::string>& roles,
                                    double threshold) {
  std::map<std::string, Ranks> members;
  for (size_t rank = 0; rank < times.ranks; ++rank) {
    members[roles.at(rank)].push_back(static_cast<int32_t>(rank));
  }
  std::vector<Finding> findings;
  bool compared = false;
  for (const auto& [role, ranks] : members) {
    OwnTimes of_role{times.steps, ranks.size(), {}};
    for (size_t step = 0; step < times.steps; ++step) {
      for (const int32_t rank : ranks) of_role.seconds.push_back(times.At(step, rank));
    }
    const Comparison comparison = CompareRanks(of_role, threshold);
    compared |= comparison.cv.has_value();
    for (const SlowRank& slow : comparison.slow) {
      const int32_t rank = ranks[slow.rank];
      findings.push_back(Describe(slow, rank, RankList({rank}), role, ranks.size()));
      findings.back().step = slow.first_step;
    }
  }
  if (!compared) {
    throw std::invalid_argument(
        absl::StrCat("not enough data: give at least ", kFewestStepsCompared,
                     " steps with finite, positive times for at least 2 ranks of one role"));
  }
  WorstFirst(findings);
  return findings;
}

}  // namespace stepwatch
