#include "analysis/speed/stragglers.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "analysis/speed/costs.h"
#include "analysis/speed/laggards.h"
#include "analysis/speed/places.h"
#include "analysis/speed/remedies.h"
#include "analysis/statistics.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr size_t kMostFindings = 64;
constexpr size_t kPeersConsulted = 15;
constexpr size_t kPeersInACv = 1023;
// The tokens that an expert is sent show in only one of its two all_to_alls.
constexpr double kWorkPerExtraByte = 2.5;

// The slowest rank of a laggard, beside what it is slower than.
class Comparison {
 public:
  Comparison(const StepTable& table, const Laggard& laggard)
      : table_(table), column_(laggard.columns[0]), rows_(laggard.stretch.rows) {
    const Columns& members = table.roles[table.columns[column_].role].columns;
    for (const size_t member : SampleOf(members.size(), kPeersConsulted + 1)) {
      if (std::ranges::count(laggard.columns, members[member]) == 0) {
        peers_.push_back(members[member]);
      }
    }
    std::ranges::sort(peers_, {}, [&](size_t peer) {
      const double own = table.MedianOwn(peer, rows_);
      return std::isnan(own) ? HUGE_VAL : own;
    });
    peers_.resize((peers_.size() + 1) / 2);  // the others may be slow too
  }

  double Own(float StepSummary::* part) const { return Median(table_.Part(column_, part, rows_)); }
  double Usual(float StepSummary::* part) const {
    if (peers_.empty()) return Median(table_.Part(column_, part, {0, rows_.begin}));
    std::vector<float> medians;
    for (const size_t peer : peers_) medians.push_back(Median(table_.Part(peer, part, rows_)));
    return Median(medians);
  }
  double Excess(float StepSummary::* part) const { return Own(part) - Usual(part); }

  // The time that its extra bytes account for, going by how its own time follows its bytes from
  // step to step. Nothing if they vary too little to show that.
  std::optional<double> TimeOfExtraBytes(double excess_seconds) const {
    const std::vector<float> bytes = table_.Part(column_, &StepSummary::exchanged_bytes, rows_);
    const std::span<const float> own = rows_.Of(table_.Own(column_));
    const double usual_bytes = Median(bytes);
    const double usual_own = table_.MedianOwn(column_, rows_);
    double squares = 0;
    double products = 0;
    for (size_t i = 0; i < bytes.size(); ++i) {
      if (own[i] == 0 || own[i] > 2 * usual_own) continue;
      squares += (bytes[i] - usual_bytes) * (bytes[i] - usual_bytes);
      products += (bytes[i] - usual_bytes) * (own[i] - usual_own);
    }
    const double extra = Excess(&StepSummary::exchanged_bytes);
    if (!(5 * extra * MedianSigma(own) / std::sqrt(squares) < excess_seconds)) return std::nullopt;
    return extra * products / squares;
  }

  void Locate(Finding& finding) const {
    const Digest& rank = *table_.columns[column_].digest;
    const Period period = IsOngoing(table_, rows_) ? Period::kRecent : Period::kWholeRun;
    if (!peers_.empty()) {
      const Digest& peer = *table_.columns[peers_.back()].digest;
      LocateExcess(finding, rank, PlacesOf(rank, period), PlacesOf(peer, period));
    } else if (period == Period::kRecent) {
      LocateExcess(finding, rank, PlacesOf(rank, period), PlacesOf(rank, Period::kWholeRun));
    }
  }

 private:
  const StepTable& table_;
  const size_t column_;
  const Rows rows_;
  Columns peers_;
};

// A rank that is sent more work is no straggler.
bool BlameRouting(const StepTable& table, const Laggard& laggard, const Comparison& comparison,
                  double excess, Finding& finding) {
  const double extra = comparison.Excess(&StepSummary::exchanged_bytes) /
                       comparison.Usual(&StepSummary::exchanged_bytes);
  if (!laggard.has_peers || !(kWorkPerExtraByte * extra >= laggard.stretch.slowdown)) return false;
  if (2 * comparison.TimeOfExtraBytes(excess).value_or(excess) < excess) return false;
  finding.busiest = std::exchange(finding.ranks, {});
  finding.kind = "imbalance";
  finding.cause = "experts";
  finding.id = absl::StrCat("imbalance-experts-", finding.busiest.front());
  finding.summary = absl::StrFormat(
      "%s is sent more tokens than its peers, and takes %.0f%% longer",
      RankList({table.columns[laggard.columns[0]].rank}), 100 * laggard.stretch.slowdown);
  finding.evidence.push_back(
      absl::StrFormat("it sends %.0f%% more bytes with all_to_all", 100 * extra));
  finding.advice =
      "balance the routing (an auxiliary loss, a capacity factor) or move the busy experts apart; "
      "suspect the machine only if it stays slow after that.";
  return true;
}

void NameCause(StepTable& table, const Laggard& laggard, double excess, Finding& finding) {
  const Comparison comparison(table, laggard);
  if (BlameRouting(table, laggard, comparison, excess, finding)) return;
  for (const Cause& cause : kCauses) {
    const double more = comparison.Excess(cause.of_rank);
    if (!(more > cause.least_share * excess)) continue;
    finding.cause = cause.name;
    absl::StrAppend(&finding.summary, ", because of ", cause.what);
    finding.evidence.push_back(
        absl::StrCat(cause.what, " takes ", Duration(Nanoseconds(more)), " more a step"));
    finding.advice = cause.advice;
    for (const size_t column : laggard.columns) table.columns[column].cured_part = cause.of_rank;
    break;
  }
  if (finding.cause == "compute" || finding.cause == "data") comparison.Locate(finding);
}

std::string Who(const StepTable& table, const Laggard& laggard) {
  const Ranks ranks = table.RanksOf(laggard.columns);
  if (table.job == nullptr) return RankList(ranks);
  if (!laggard.is_node()) return RanksWithHosts(*table.job, ranks);
  const std::string& host = table.columns[laggard.columns[0]].digest->identity.host;
  return absl::StrCat("node ", host, " (all of ", RankList(ranks), ")");
}

Finding Describe(StepTable& table, const Laggard& laggard) {
  const auto& [rows, slowdown, z_score] = laggard.stretch;
  const size_t column = laggard.columns[0];
  const RoleMembers& role = table.roles[table.columns[column].role];
  Finding finding{.kind = "straggler",
                  .ranks = table.RanksOf(laggard.columns),
                  .step = table.rows[rows.begin].number,
                  .cause = "compute"};
  finding.id = absl::StrCat(laggard.is_node() ? "straggler-node-" : "straggler-", finding.ranks[0]);
  const bool is_ongoing = IsOngoing(table, rows);
  finding.summary =
      absl::StrFormat("%s %s %.0f%% slower than %s", Who(table, laggard), is_ongoing ? "is" : "was",
                      100 * slowdown, laggard.has_peers ? "its peers" : "it had been");
  if (!is_ongoing) {
    absl::StrAppend(&finding.summary, " until step ", table.rows[rows.end - 1].number);
  }

  const double own = table.MedianOwn(column, rows);
  std::vector<double> medians;
  for (const size_t member : SampleOf(role.columns.size(), kPeersInACv)) {
    medians.push_back(table.MedianOwn(role.columns[member], rows));
  }
  const double cv = CoefficientOfVariation(medians);
  finding.figures = {
      {"slowdown", slowdown}, {"z_score", z_score}, {"cv", cv}, {"own_seconds", own}};
  if (!is_ongoing) {
    finding.figures["until_step"] = static_cast<double>(table.rows[rows.end - 1].number);
  }
  finding.evidence = {
      absl::StrCat("own time ", Duration(Nanoseconds(own)), " a step against ",
                   Duration(Nanoseconds(own / (1 + slowdown))), ", over ", StepSpan(table, rows)),
      laggard.has_peers
          ? absl::StrFormat(
                "z-score %.1f; own time has a CV of %.1f%% among the %d ranks of role \"%s\"",
                z_score, 100 * cv, role.columns.size(), role.name)
          : absl::StrFormat(
                "z-score %.1f; no rank on another host has its role, and the others did not slow "
                "down with it",
                z_score)};
  const double past = table.MedianOwn(column, {0, rows.begin});
  if (laggard.has_peers && rows.begin >= kFewestStepsCompared && past > 0) {
    finding.evidence.push_back(
        absl::StrCat("before that, its own time was ", Duration(Nanoseconds(past))));
  }
  finding.advice =
      "check whether it does extra work; if not, check its GPU's clocks and what else runs on its "
      "host.";
  if (table.job != nullptr) NameCause(table, laggard, own - own / (1 + slowdown), finding);
  return finding;
}

// Work that is taken from a busy rank goes to its peers.
void ShareOutExcess(const StepTable& table, Laggard& laggard) {
  const size_t peers = table.roles[table.columns[laggard.columns[0]].role].columns.size();
  const double part =
      std::min(static_cast<double>(laggard.columns.size()) / static_cast<double>(peers), 1.0);
  for (double& slowdown : laggard.slowdowns) slowdown = (1 + slowdown) / (1 + part * slowdown) - 1;
}

void Scale(StepTable& table, const Laggard& laggard, bool cures) {
  for (size_t i = 0; i < laggard.columns.size(); ++i) {
    const auto factor = static_cast<float>(1 + laggard.slowdowns[i]);
    for (float& own : laggard.stretch.rows.Of(table.Own(laggard.columns[i]))) {
      own = cures ? own / factor : own * factor;
    }
  }
}

// Of two equally slow ranks, neither could be cured alone to any gain. So each one's cost is what
// it would cost as the only one.
void CureAndCost(StepTable& table, const std::vector<Laggard>& laggards,
                 std::span<Finding> findings) {
  std::vector<size_t> pipeline_of(table.columns.size());
  for (size_t index = 0; index < table.pipelines.size(); ++index) {
    for (const size_t column : table.pipelines[index].columns) pipeline_of[column] = index;
  }
  const std::vector<Pipeline> measured = table.pipelines;
  const std::vector<float> before = Replay(table, table.all());
  for (const Laggard& laggard : laggards) {
    Scale(table, laggard, true);
    for (const size_t column : laggard.columns) {
      table.pipelines[pipeline_of[column]].serial = table.typical_serial;
    }
  }
  const std::vector<float> cured = Replay(table, table.all());
  for (size_t row = 0; row < cured.size(); ++row) {
    table.rows[row].explained =
        std::clamp(before[row] - cured[row], 0.0F, 0.99F * table.rows[row].seconds);
  }
  for (size_t i = 0; i < findings.size(); ++i) {
    const Rows rows = laggards[i].stretch.rows;
    std::vector<float> savings(rows.Of(cured).begin(), rows.Of(cured).end());
    Scale(table, laggards[i], false);
    for (const size_t column : laggards[i].columns) {
      ExtendByPipeline(table, measured[pipeline_of[column]], rows, savings);
    }
    Scale(table, laggards[i], true);
    // Ranks that never wait for each other have steps of their own lengths.
    const double seconds = std::max(CappedMean(savings), MeanOf(table.At(rows), &StepRow::seconds));
    for (size_t row = 0; row < rows.size(); ++row) savings[row] -= cured[rows.begin + row];
    findings[i].cost = CappedMean(savings) / seconds;
  }
}

}  // namespace

void AddStragglers(StepTable& table, bool only_ongoing, Verdict& verdict) {
  std::vector<Laggard> laggards = FindLaggards(table, only_ongoing, verdict.roles);
  if (laggards.empty()) return;
  std::vector<Finding> findings;
  Ranks others;
  for (Laggard& laggard : laggards) {
    if (findings.size() < kMostFindings) {
      findings.push_back(Describe(table, laggard));
      if (findings.back().kind == "imbalance") ShareOutExcess(table, laggard);
    } else {
      std::ranges::copy(table.RanksOf(laggard.columns), std::back_inserter(others));
    }
  }
  CureAndCost(table, laggards, findings);
  if (!others.empty()) {
    findings.back().evidence.push_back(absl::StrCat("slow too, by less: ", RankList(others)));
    findings.back().suspects = std::move(others);
  }
  std::ranges::move(findings, std::back_inserter(verdict.findings));
}

}  // namespace stepwatch
