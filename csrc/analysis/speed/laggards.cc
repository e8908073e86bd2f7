#include "analysis/speed/laggards.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "analysis/speed/costs.h"
#include "analysis/speed/roles.h"

namespace stepwatch {
namespace {

constexpr size_t kReferenceSteps = 32;
constexpr size_t kWitnesses = 15;
constexpr int kMostSplits = 4;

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

  // A rank with no peer, or with none on another host, is slow if its own time has risen and the
  // other ranks' has not.
  void AgainstThePast() {
    if (table_.rows.size() < kReferenceSteps + kFewestStepsOfAState) return;
    Columns columns;
    std::vector<bool> is_confined;
    for (const RoleMembers& role : table_.roles) {
      is_confined.push_back(IsConfined(role));
      if (is_confined.back()) std::ranges::copy(role.columns, std::back_inserter(columns));
    }
    const size_t confined = columns.size();
    if (confined == 0) return;
    for (const size_t column : SampleOf(table_.columns.size(), kWitnesses)) {
      if (!is_confined[table_.columns[column].role]) columns.push_back(column);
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
    for (size_t member = 0; member < confined; ++member) {
      std::optional<SlowStretch> slow = peers.Judge(member).slow;
      const size_t column = columns[member];
      if (!slow || slowdowns_.contains(column) ||
          table_.UsualPattern(reference) != table_.UsualPattern(slow->rows))
        continue;
      // Where the others have changed as well, the work has, and it need not scale alike in all.
      const double rise =
          table_.MedianOwn(column, slow->rows) / table_.MedianOwn(column, reference);
      const double of_others = rise / (1 + slow->slowdown) - 1;
      slow->slowdown = std::min(slow->slowdown, rise - 1);
      if (slow->slowdown >= table_.threshold && 3 * std::abs(of_others) < slow->slowdown) {
        Consider(column, *slow, false);
      }
    }
  }

  // If the slowest rank's place in its group is slow in the other groups too, as where one rank of
  // each loads the data, the ranks in that place.
  std::optional<RoleMembers> FindPlaceWithMoreWork() {
    if (found_.empty() || table_.job == nullptr) return std::nullopt;
    const Laggard& worst = *std::ranges::max_element(
        found_, {}, [](const Laggard& laggard) { return laggard.stretch.slowdown; });
    const Column& column = table_.columns[worst.columns[0]];
    if (!column.digest->role.empty()) return std::nullopt;
    std::set<int64_t> sizes = {std::ranges::count(
        table_.columns, HostOf(worst.columns[0]),
        [](const Column& other) { return std::string_view(other.digest->identity.host); })};
    for (const GroupState& state : column.digest->groups) {
      const std::vector<Members::Run>& runs = state.group.members.runs;
      if (runs.size() == 1 && runs[0].stride == 1) sizes.insert(runs[0].count);
    }
    for (const int64_t size : sizes) {
      if (size < 2) continue;
      RoleMembers place{absl::StrCat("place ", column.rank % size, " of each ", size)};
      std::ranges::copy_if(
          table_.roles[column.role].columns, std::back_inserter(place.columns),
          [&](size_t other) { return (table_.columns[other].rank - column.rank) % size == 0; });
      // Scripts single out the first; any other could be chance among few.
      if (place.columns.size() < (column.rank % size == 0 ? 2 : 4)) continue;
      const std::vector<size_t> sample = SampleOf(place.columns.size(), kWitnesses);
      const auto is_slow = [&](size_t index) {
        return 2 * SlowdownOf(place.columns[index], worst.stretch.rows) >= worst.stretch.slowdown;
      };
      if (4 * std::ranges::count_if(sample, is_slow) >= 3 * std::ssize(sample)) return place;
    }
    return std::nullopt;
  }

  std::vector<Laggard> Finish() {
    std::ranges::stable_sort(found_, std::greater(),
                             [](const Laggard& laggard) { return laggard.stretch.slowdown; });
    if (found_.empty() || table_.job == nullptr) return std::move(found_);
    absl::flat_hash_map<std::string_view, Columns> hosts;
    for (const Laggard& laggard : found_) hosts[HostOf(laggard.columns[0])];
    for (size_t column = 0; column < table_.columns.size(); ++column) {
      if (const auto host = hosts.find(HostOf(column)); host != hosts.end()) {
        host->second.push_back(column);
      }
    }
    std::vector<Laggard> laggards;
    for (Laggard& laggard : found_) {
      const auto host = hosts.find(HostOf(laggard.columns[0]));
      if (host == hosts.end()) continue;  // part of a slow node
      // Only the slowest of a host may stand for it.
      if (ExtendToNode(laggard, std::exchange(host->second, {}))) hosts.erase(host);
      const bool is_alone =
          table_.roles[table_.columns[laggard.columns[0]].role].columns.size() == 1;
      if (laggard.has_peers || is_alone || laggard.is_node()) {
        laggards.push_back(std::move(laggard));
      }
    }
    return laggards;
  }

 private:
  std::string_view HostOf(size_t column) const {
    return table_.columns[column].digest->identity.host;
  }

  bool IsConfined(const RoleMembers& role) const {
    if (role.columns.size() == 1) return true;
    return table_.job != nullptr && table_.roles.size() > 1 &&
           std::ranges::all_of(role.columns, [&](size_t column) {
             return HostOf(column) == HostOf(role.columns[0]);
           });
  }

  double SlowdownOf(size_t column, Rows rows) const {
    const size_t role = table_.columns[column].role;
    const Columns& members = table_.roles[role].columns;
    const auto found = slowdowns_.find(column);
    return std::max(
        peers_[role].Slowdown(std::ranges::lower_bound(members, column) - members.begin(), rows),
        found != slowdowns_.end() ? found->second : 0);
  }

  // Ranks that meet in collectives take equally long over their steps, however slow one is. If not,
  // those are other steps: a rank in DDP's join() counts fewer.
  bool IsOutOfStep(size_t column, const SlowStretch& slow) const {
    const Digest* rank = table_.columns[column].digest;
    if (rank == nullptr || UsualStep(*rank).has_collectives == 0) return false;
    const Columns& members = table_.roles[table_.columns[column].role].columns;
    const auto pace = [&](size_t of) {
      return CappedMean(table_.Part(of, &StepSummary::seconds, slow.rows));
    };
    std::vector<float> paces;
    for (const size_t member : SampleOf(members.size(), 5)) {
      const Digest& peer = *table_.columns[members[member]].digest;
      if (std::abs(peer.steps - rank->steps) > 1) {
        paces.push_back(static_cast<float>(pace(members[member])));
      }
    }
    return pace(column) > Median(paces) * (1 + slow.slowdown / 2);
  }

  void Consider(size_t column, const SlowStretch& slow, bool has_peers) {
    if (only_ongoing_ && !IsOngoing(table_, slow.rows)) return;
    // The monitor cannot know that a short run is nearly over, so it waits for the evidence.
    const bool fills_the_run = !only_ongoing_ && 2 * slow.rows.size() > table_.rows.size();
    const double excess = table_.MedianOwn(column, slow.rows) * (1 - 1 / (1 + slow.slowdown));
    if (!IsAboveJitter(table_, excess) || !(fills_the_run || Lasts(table_, slow.rows))) return;
    if (IsOutOfStep(column, slow)) return;
    found_.push_back({{column}, {slow.slowdown}, slow, has_peers});
    slowdowns_[column] = slow.slowdown;
  }

  // The node's other ranks need not pass the test themselves: that would name them one by one.
  bool ExtendToNode(Laggard& laggard, const Columns& neighbours) {
    const SlowStretch& slow = laggard.stretch;
    Laggard node = laggard;
    for (const size_t column : neighbours) {
      if (column == laggard.columns[0]) continue;
      const double slowdown = SlowdownOf(column, slow.rows);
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

std::vector<Laggard> FindLaggards(StepTable& table, bool only_ongoing,
                                  std::vector<RoleScores>& scores) {
  for (int splits = 0;; ++splits) {
    Search search(table, only_ongoing);
    scores.clear();
    for (const RoleMembers& role : table.roles) scores.push_back(search.AgainstPeers(role));
    std::optional<RoleMembers> place =
        splits < kMostSplits ? search.FindPlaceWithMoreWork() : std::nullopt;
    if (place) {
      SplitOff(table, std::move(*place));
      continue;
    }
    search.AgainstThePast();
    return search.Finish();
  }
}

double CoefficientOfVariation(std::vector<double> own_seconds) {
  std::erase_if(own_seconds, [](double value) { return std::isnan(value); });
  const auto count = static_cast<double>(own_seconds.size());
  double mean = 0;
  double variance = 0;
  for (const double value : own_seconds) mean += value / count;
  for (const double value : own_seconds) {
    variance += (value / mean - 1) * (value / mean - 1) / count;
  }
  return std::sqrt(variance);
}

}  // namespace stepwatch
