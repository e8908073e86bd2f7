// Walks the wait graph.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "analysis/wait_graph.h"
#include "analysis/words.h"

namespace stepwatch {

// Peels off every rank whose waits could all still end; the rest wait on a cycle. With
// `only_certain`, doubtful waits are left out and a hopeless meeting counts as a cycle does.
std::vector<bool> WaitGraph::Entangled(bool only_certain) const {
  std::vector<size_t> ranks_missing(meetings_.size());
  std::vector<size_t> waits_left(job_.size());
  std::vector<Ranks> waiters(meetings_.size());
  for (size_t index = 0; index < meetings_.size(); ++index) {
    const Meeting& meeting = meetings_[index];
    ranks_missing[index] = meeting.holding_up.size();
    if (!only_certain) continue;
    const bool has_dead_member = std::ranges::any_of(
        meeting.holding_up, [&](int32_t rank) { return job_.Find(rank)->exit.has_value(); });
    const bool hopeless = meeting.disagree || !meeting.gone.empty() || has_dead_member;
    ranks_missing[index] += hopeless;
    for (const Arrival& arrival : meeting.waiting) {
      // Whatever else the rank does meanwhile, it cannot do without a collective's result.
      const bool needed = hopeless && !IsPointToPoint(arrival.operation->op);
      const auto& waits = waits_[arrival.rank];
      const auto wait = std::ranges::find(waits, index, &Wait::meeting);
      if (wait != waits.end() && (wait->certain || needed) && meeting.trustworthy &&
          arrival.operation->state != OpState::kFailed && !meeting.is_rendezvous()) {
        waiters[index].push_back(arrival.rank);
      }
    }
  }
  for (int32_t rank = 0; !only_certain && rank < job_.size(); ++rank) {
    for (const Wait& wait : waits_[rank]) waiters[wait.meeting].push_back(rank);
  }
  for (size_t index = 0; index < meetings_.size(); ++index) {
    for (const int32_t rank : waiters[index]) waits_left[rank] += ranks_missing[index] > 0;
  }

  Ranks freed;
  for (int32_t rank = 0; rank < job_.size(); ++rank) {
    if (waits_left[rank] == 0) freed.push_back(rank);
  }
  std::vector<bool> entangled(job_.size(), true);
  for (size_t next = 0; next < freed.size(); ++next) {
    entangled[freed[next]] = false;
    for (const size_t index : held_up_by_[freed[next]]) {
      if (--ranks_missing[index] > 0) continue;
      for (const int32_t rank : waiters[index]) {
        if (--waits_left[rank] == 0) freed.push_back(rank);
      }
    }
  }
  return entangled;
}

bool WaitGraph::Deadlocked() const { return std::ranges::count(Entangled(true), true) > 0; }

bool WaitGraph::StrandsASurvivor() const {
  const auto has_exited = [&](int32_t rank) { return job_.Find(rank)->exit.has_value(); };
  const auto is_blocked = [&](const Arrival& arrival) {
    return IsSurvivor(*job_.Find(arrival.rank)) && arrival.operation->open() &&
           (!IsPointToPoint(arrival.operation->op) || BlocksForCertain(*arrival.operation));
  };
  return std::ranges::any_of(meetings_, [&](const Meeting& meeting) {
    // Some other process may yet take a place in init_process_group, unless a launcher owns it.
    if (meeting.is_rendezvous() && job_.launchers == Launchers::kWatching) return false;
    return meeting.trustworthy && std::ranges::any_of(meeting.waiting, is_blocked) &&
           (std::ranges::any_of(meeting.holding_up, has_exited) ||
            std::ranges::any_of(meeting.gone, has_exited) ||
            std::ranges::any_of(meeting.waiting, has_exited, &Arrival::rank));
  });
}

std::vector<Ranks> WaitGraph::Cycles() const {
  // Of the entangled ranks, peel off those that no entangled rank waits for.
  std::vector<bool> in_cycle = Entangled(false);
  std::vector<size_t> waiters_left(meetings_.size());
  std::vector<size_t> needed_by(job_.size());
  for (int32_t rank = 0; rank < job_.size(); ++rank) {
    if (!in_cycle[rank]) continue;
    for (const Wait& wait : waits_[rank]) {
      if (waiters_left[wait.meeting]++ > 0) continue;
      for (const int32_t absent : meetings_[wait.meeting].holding_up) ++needed_by[absent];
    }
  }
  Ranks bystanders;
  for (int32_t rank = 0; rank < job_.size(); ++rank) {
    if (in_cycle[rank] && needed_by[rank] == 0) bystanders.push_back(rank);
  }
  for (size_t next = 0; next < bystanders.size(); ++next) {
    in_cycle[bystanders[next]] = false;
    for (const Wait& wait : waits_[bystanders[next]]) {
      if (--waiters_left[wait.meeting] > 0) continue;
      for (const int32_t absent : meetings_[wait.meeting].holding_up) {
        if (--needed_by[absent] == 0 && in_cycle[absent]) bystanders.push_back(absent);
      }
    }
  }

  std::vector<Ranks> cycles;
  std::vector<bool> visited(meetings_.size());
  for (int32_t start = 0; start < job_.size(); ++start) {
    if (!in_cycle[start]) continue;
    in_cycle[start] = false;
    Ranks& cycle = cycles.emplace_back(1, start);
    const auto visit = [&](size_t index) {
      if (visited[index]) return;
      visited[index] = true;
      for (const Ranks& ranks : {meetings_[index].holding_up, RanksOf(meetings_[index].waiting)}) {
        for (const int32_t rank : ranks) {
          if (in_cycle[rank]) cycle.push_back(rank);
          in_cycle[rank] = false;
        }
      }
    };
    // NOLINTNEXTLINE(modernize-loop-convert): it grows
    for (size_t next = 0; next < cycle.size(); ++next) {
      for (const Wait& wait : waits_[cycle[next]]) visit(wait.meeting);
      for (const size_t index : held_up_by_[cycle[next]]) visit(index);
    }
    std::ranges::sort(cycle);
  }
  return cycles;
}

std::string WaitGraph::DescribeWaiters(const Ranks& roots) const {
  constexpr size_t kMostClauses = 4;
  std::vector<std::string> clauses;
  std::vector<bool> named(job_.size());
  std::vector<bool> visited(meetings_.size());
  for (const int32_t root : roots) named[root] = true;
  Ranks queue = roots;
  Ranks others;
  for (size_t next = 0; next < queue.size(); ++next) {
    for (const size_t index : held_up_by_[queue[next]]) {
      if (visited[index]) continue;
      visited[index] = true;
      Ranks ranks = RanksOf(meetings_[index].waiting);
      std::erase_if(ranks, [&](int32_t rank) { return named[rank]; });
      for (const int32_t rank : ranks) named[rank] = true;
      queue.insert(queue.end(), ranks.begin(), ranks.end());
      if (ranks.empty()) continue;
      if (clauses.size() == kMostClauses) {
        others.insert(others.end(), ranks.begin(), ranks.end());
        continue;
      }
      const Arrival& first = *std::ranges::find(meetings_[index].waiting, ranks[0], &Arrival::rank);
      clauses.push_back(absl::StrCat(RankList(ranks),
                                     next < roots.size() ? " in " : " behind them in ",
                                     Describe(first.group->group, *first.operation),
                                     SiteSuffix(*job_.Find(first.rank), first.operation->site)));
    }
  }
  if (!others.empty()) clauses.push_back(RankList(others) + " in other operations");
  return absl::StrJoin(clauses, "; ");
}

}  // namespace stepwatch
