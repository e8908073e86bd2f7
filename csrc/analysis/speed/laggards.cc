#include "analysis/speed/laggards.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "analysis/speed/costs.h"

namespace stepwatch {
namespace {

constexpr size_t kReferenceSteps = 32;
constexpr size_t kWitnesses = 15;

// The latest third of the steps against the first, with spikes pulled in.
std::optional<double> OwnChange(std::span<const float> own, double median) {
  const size_t third = own.size() / 3;
  const auto mean = [&](std::span<const float> part) {
    float sum = 0;
    for (const float seconds : part) sum += std::min(seconds, static_cast<float>(3 * median));
    return sum / static_cast<float>(part.size() - std::ranges::count(part, 0.0F));
  };
  const double change = mean(own.last(third)) / mean(own.first(third)) - 1;
  return third >= kFewestStepsCompared && std::isfinite(change) ? std::optional(change)
                                                                : std::nullopt;
}

class Search {
 public:
  Search(const StepTable& table, bool only_ongoing)
      : table_(table),
        only_ongoing_(only_ongoing),
        demands_{
            .threshold = table.threshold,
            .looks = static_cast<double>(table.columns.size()) *
                     static_cast<double>(table.rows.empty() ? 1 : table.rows.back().ordinal + 1)} {}

  RoleScores AgainstPeers(const RoleMembers& role) {
    std::vector<std::span<const float>> own;
    for (const size_t column : role.columns) own.push_back(table_.Own(column));
    Peers& peers = peers_.emplace_back(own, demands_);
    RoleScores scores{role.name};
    std::vector<double> medians;
    bool is_compared = false;
    for (size_t member = 0; member < role.columns.size(); ++member) {
      const Standing standing = peers.Judge(member);
      scores.ranks.push_back({table_.columns[role.columns[member]].rank, standing.own_seconds,
                              standing.z_score, OwnChange(own[member], standing.own_seconds)});
      medians.push_back(standing.own_seconds);
      is_compared |= standing.z_score.has_value();
      if (standing.slow) Consider(role.columns[member], *standing.slow, true);
    }
    if (is_compared) scores.cv = CoefficientOfVariation(medians);
    return scores;
  }

  // A rank alone in its role is slow if its own time has risen and the other ranks' has not.
  void AgainstThePast() {
    Columns columns;
    for (const RoleMembers& role : table_.roles) {
      if (role.columns.size() == 1) columns.push_back(role.columns[0]);
    }
    const size_t alone = columns.size();
    if (alone == 0 || table_.rows.size() < kReferenceSteps + kFewestStepsOfAState) return;
    for (const size_t column : SampleOf(table_.columns.size(), kWitnesses)) {
      if (table_.roles[table_.columns[column].role].columns.size() > 1) columns.push_back(column);
    }
    const Rows reference{0, kReferenceSteps};
    std::vector<std::vector<float>> relative;
    for (const size_t column : columns) {
      const auto past = static_cast<float>(table_.MedianOwn(column, reference));
      std::vector<float>& series = relative.emplace_back();
      for (const float own : table_.Own(column)) series.push_back(past > 0 ? own / past : 0);
    }
    Peers peers({relative.begin(), relative.end()},
                {demands_.threshold, demands_.looks, kReferenceSteps});
    for (size_t member = 0; member < alone; ++member) {
      std::optional<SlowStretch> slow = peers.Judge(member).slow;
      if (!slow) continue;
      // Or the others may merely have become faster.
      const size_t column = columns[member];
      const double rise =
          table_.MedianOwn(column, slow->rows) / table_.MedianOwn(column, reference);
      slow->slowdown = std::min(slow->slowdown, rise - 1);
      if (slow->slowdown >= table_.threshold) Consider(column, *slow, false);
    }
  }

  std::vector<Laggard> Finish() {
    std::ranges::stable_sort(found_, std::greater(),
                             [](const Laggard& laggard) { return laggard.stretch.slowdown; });
    if (found_.empty() || table_.job == nullptr) return std::move(found_);
    absl::flat_hash_map<std::string_view, Columns> hosts;
    for (size_t column = 0; column < table_.columns.size(); ++column) {
      hosts[HostOf(column)].push_back(column);
    }
    std::vector<Laggard> laggards;
    for (Laggard& laggard : found_) {
      const auto host = hosts.find(HostOf(laggard.columns[0]));
      if (host == hosts.end()) continue;  // part of a slow node
      if (ExtendToNode(laggard, host->second)) hosts.erase(host);
      laggards.push_back(std::move(laggard));
    }
    return laggards;
  }

 private:
  std::string_view HostOf(size_t column) const {
    return table_.columns[column].digest->identity.host;
  }

  void Consider(size_t column, const SlowStretch& slow, bool has_peers) {
    if (only_ongoing_ && !IsOngoing(table_, slow.rows)) return;
    // The monitor cannot know that a short run is nearly over, so it waits for the evidence.
    const bool fills_the_run = !only_ongoing_ && 2 * slow.rows.size() > table_.rows.size();
    const double excess = table_.MedianOwn(column, slow.rows) * (1 - 1 / (1 + slow.slowdown));
    if (!IsAboveJitter(table_, excess) || !(fills_the_run || Lasts(table_, slow.rows))) return;
    found_.push_back({{column}, {slow.slowdown}, slow, has_peers});
    slowdowns_[column] = slow.slowdown;
  }

  // The node's other ranks need not pass the test themselves: that would name them one by one.
  bool ExtendToNode(Laggard& laggard, const Columns& neighbours) {
    const SlowStretch& slow = laggard.stretch;
    Laggard node = laggard;
    for (const size_t column : neighbours) {
      if (column == laggard.columns[0]) continue;
      const size_t role = table_.columns[column].role;
      const Columns& members = table_.roles[role].columns;
      const size_t member = std::ranges::lower_bound(members, column) - members.begin();
      const double slowdown =
          members.size() > 1 ? peers_[role].Slowdown(member, slow.rows) : slowdowns_[column];
      if (slowdown < std::max(slow.slowdown, table_.threshold) / 2) return false;
      node.columns.push_back(column);
      node.slowdowns.push_back(slowdown);
    }
    laggard = std::move(node);
    return laggard.is_node();
  }

  const StepTable& table_;
  const bool only_ongoing_;
  const Peers::Demands demands_;
  std::vector<Peers> peers_;  // by role
  std::vector<Laggard> found_;
  absl::flat_hash_map<size_t, double> slowdowns_;
};

}  // namespace

std::vector<Laggard> FindLaggards(const StepTable& table, bool only_ongoing,
                                  std::vector<RoleScores>& scores) {
  Search search(table, only_ongoing);
  for (const RoleMembers& role : table.roles) scores.push_back(search.AgainstPeers(role));
  search.AgainstThePast();
  return search.Finish();
}

double CoefficientOfVariation(std::vector<double> own_seconds) {
  std::erase_if(own_seconds, [](double value) { return std::isnan(value); });
  const auto count = static_cast<double>(own_seconds.size());
  double mean = 0;
  double variance = 0;
  for (const double value : own_seconds) mean += value / count;
  for (const double value : own_seconds)
    variance += (value / mean - 1) * (value / mean - 1) / count;
  return std::sqrt(variance);
}

}  // namespace stepwatch
