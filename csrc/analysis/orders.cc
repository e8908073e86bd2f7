#include "analysis/orders.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "analysis/mismatches.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

using Calls = std::span<const PackedCall>;

// The two are close, so that when all ranks change, each stops judging by its old habit well
// before any other has settled on the new one.
constexpr int32_t kSettledTrust = 8;
constexpr int32_t kFullTrust = 10;
constexpr size_t kReorderingsKept = 16;

// How many calls, and how many unsteady ranges, each group may hold.
size_t Room(const Digest& digest) {
  return std::clamp<size_t>(32768 / std::max<size_t>(digest.groups.size(), 1), 16, 4096);
}

PackedCall Pack(const Operation& operation) {
  return uint64_t{operation.site} << 32 | static_cast<uint32_t>(operation.peer + 1) << 8 |
         static_cast<uint8_t>(operation.op);
}

Call Unpack(PackedCall call) {
  return {.site = static_cast<uint32_t>(call >> 32), .op = static_cast<Op>(call & 0xff)};
}

// Whether a call is missing from its place in the repeating habit, and turns up in another.
std::optional<Reordering> FindMove(Calls habit, Calls calls) {
  const auto expected = [&](size_t place) { return habit[place % habit.size()]; };
  std::vector<size_t> changed;
  absl::flat_hash_set<PackedCall> missing;
  for (size_t place = 0; place < calls.size(); ++place) {
    if (calls[place] == expected(place)) continue;
    changed.push_back(place);
    missing.insert(expected(place));
  }
  // Changes before that one are stand-ins, unless they are what pushed it aside.
  const auto moved =
      std::ranges::find_if(changed, [&](size_t place) { return missing.contains(calls[place]); });
  if (moved == changed.end()) return std::nullopt;
  size_t first = *moved;
  while (first > 0 && calls[first - 1] != expected(first - 1)) --first;
  return Reordering{.expected = expected(first), .actual = calls[first]};
}

// Repeats go first, so that a change that all ranks make again and again pushes no other out.
void Keep(std::vector<Reordering>& kept, const Reordering& reordering) {
  if (kept.size() >= kReorderingsKept) {
    absl::flat_hash_set<std::tuple<uint32_t, PackedCall, PackedCall>> seen;
    auto dropped = kept.begin();
    while (dropped != kept.end() &&
           seen.emplace(dropped->group, dropped->expected, dropped->actual).second) {
      ++dropped;
    }
    kept.erase(dropped != kept.end() ? dropped : kept.begin() + kReorderingsKept / 2);
  }
  kept.push_back(reordering);
}

void LookForMove(Digest& digest, uint32_t group, GroupOrder& order) {
  std::vector<PackedCall> calls = std::exchange(order.short_calls, {});
  const auto carried = static_cast<uint32_t>(calls.size());
  if (order.has_gap) return;
  if (carried == 0) {
    if (order.trust < kSettledTrust || order.calls.size() > order.habit.size()) return;
    if (order.calls.size() < order.habit.size()) {
      order.short_calls = order.calls;
      order.short_step = digest.step_number;
      return;
    }
    if (order.calls == order.habit) return;
  }
  calls.insert(calls.end(), order.calls.begin(), order.calls.end());
  std::optional<Reordering> move = FindMove(order.habit, calls);
  if (!move) return;
  const Calls own_step = Calls(calls).first(carried > 0 ? carried : calls.size());
  move->group = group;
  move->seqs = {order.seqs.begin - carried, order.seqs.end};
  move->step = carried > 0 ? order.short_step : digest.step_number;
  move->skipped = std::ranges::count(own_step, move->expected) <
                  std::ranges::count(order.habit, move->expected);
  Keep(digest.orders.reorderings, *move);
}

// Once there is no room, the middle of the run blurs. That can hide a fault, and not invent one.
void MarkUnsteady(GroupOrder& order, size_t room) {
  std::vector<SeqRange>& ranges = order.unsteady;
  if (!ranges.empty() && ranges.back().end == order.seqs.begin) {
    ranges.back().end = order.seqs.end;
    return;
  }
  if (ranges.size() >= room) {
    const auto middle = ranges.begin() + std::ssize(ranges) / 2;
    std::prev(middle)->end = middle->end;
    ranges.erase(middle);
  }
  ranges.push_back(order.seqs);
}

// After such a step the next may begin elsewhere in the habit, and then only look reordered.
bool MayShiftTheHabit(const GroupOrder& order) {
  if (order.calls.size() == order.habit.size()) return false;
  const absl::flat_hash_set<PackedCall> usual(order.habit.begin(), order.habit.end());
  const auto is_usual = [&](PackedCall call) { return usual.contains(call); };
  return std::ranges::count_if(order.calls, is_usual) % std::ssize(order.habit) != 0;
}

void Learn(GroupOrder& order) {
  if (order.has_gap) {
    order.trust = 0;
  } else if (order.calls == order.habit) {
    order.trust = std::min(order.trust + 1, kFullTrust);
  } else if (order.trust <= 1) {
    order.habit = order.calls;
    order.trust = 1;
  } else {
    order.trust = MayShiftTheHabit(order) ? 1 : order.trust - 1;
  }
}

// A rank that makes all its calls from one line would look steady in any order.
bool IsSteady(const GroupOrder& order) {
  return !order.has_gap && order.trust >= kSettledTrust && order.calls == order.habit &&
         std::ranges::adjacent_find(order.habit, std::not_equal_to()) != order.habit.end();
}

bool KeptItsHabit(const Digest* rank, uint64_t key, SeqRange seqs) {
  if (rank == nullptr) return false;
  const auto key_of = [](const GroupState& state) { return state.group.key; };
  // A name can be used again once its group is destroyed.
  if (std::ranges::count(rank->groups, key, key_of) != 1) return false;
  const GroupOrder* order =
      ById(rank->orders.groups, std::ranges::find(rank->groups, key, key_of)->group.id);
  if (order == nullptr || order->seqs.begin < seqs.end) return false;
  const auto next = std::ranges::upper_bound(order->unsteady, seqs.begin, {}, &SeqRange::end);
  return next == order->unsteady.end() || next->begin >= seqs.end;
}

// Asks from `place` on, and leaves it at the member that said no. That one is likely to say no to
// the next rank too, which keeps the pass linear when many ranks change together.
bool OthersKeptTheirHabits(const Job& job, int32_t rank, const Group& group, SeqRange seqs,
                           int64_t& place) {
  const int64_t size = group.members.size();
  for (int64_t asked = 0; asked < size; ++asked, place = (place + 1) % size) {
    const int32_t member = group.members.At(place);
    if (member != rank && !KeptItsHabit(job.Find(member), group.key, seqs)) return false;
  }
  return size > 1;
}

Finding Describe(const Job& job, const Digest& rank, const Reordering& reordering) {
  const int32_t number = rank.identity.rank;
  const Group& group = ById(rank.groups, reordering.group)->group;
  Ranks others = group.members.List();
  std::erase(others, number);
  Finding finding{.id = absl::StrCat("collective_mismatch-order-", number),
                  .kind = "collective_mismatch",
                  .ranks = {number},
                  .cause = "order"};
  finding.summary =
      absl::StrCat(RanksWithHosts(job, {number}), " changed the order of its collectives in group ",
                   group.name, "; nothing hung, but they paired up with other calls than before");
  finding.evidence = {absl::StrCat(RankList(others), " kept the usual order in #",
                                   reordering.seqs.begin, " to #", reordering.seqs.end - 1)};
  CiteDeparture(finding, rank,
                {.step = reordering.step,
                 .expected = Unpack(reordering.expected),
                 .actual = Unpack(reordering.actual),
                 .skipped = reordering.skipped});
  finding.advice =
      "look for a branch on the rank or on the data near that line. Collectives pair up by their "
      "order alone, so distrust the results from that step on.";
  return finding;
}

}  // namespace

void ExtendOrder(Digest& digest, uint32_t group, const Operation& operation) {
  if (IsPointToPoint(operation.op)) return;
  std::vector<GroupOrder>& orders = digest.orders.groups;
  if (orders.size() < group) orders.resize(group);
  GroupOrder& order = *ById(orders, group);
  // Lost events, rejected calls and those of other threads all break the count.
  const bool is_first = order.seqs.end == 0;
  order.has_gap |= (!is_first && operation.seq != order.seqs.end) ||
                   order.calls.size() >= Room(digest) ||
                   ById(digest.groups, group)->has_unseen_work;
  order.seqs.end = std::max(order.seqs.end, operation.seq + 1);
  if (!order.has_gap) order.calls.push_back(Pack(operation));
}

void EndOrderOfStep(Digest& digest) {
  uint32_t group = 0;
  for (GroupOrder& order : digest.orders.groups) {
    ++group;
    if (order.calls.empty() && !order.has_gap) continue;
    if (order.habit.empty()) {  // whatever else a damaged record says
      order.trust = 0;
      order.short_calls.clear();
    }
    LookForMove(digest, group, order);
    if (!IsSteady(order)) MarkUnsteady(order, Room(digest));
    Learn(order);
    order.calls.clear();
    order.seqs.begin = order.seqs.end;
    order.has_gap = false;
  }
}

std::optional<Finding> FindSilentReordering(const Job& job) {
  const Digest* culprit = nullptr;
  const Reordering* earliest = nullptr;
  absl::flat_hash_map<uint64_t, int64_t> places;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    for (const Reordering& reordering : rank->orders.reorderings) {
      const GroupState* state = ById(rank->groups, reordering.group);
      if (state == nullptr || (earliest != nullptr && earliest->step <= reordering.step)) continue;
      if (OthersKeptTheirHabits(job, rank->identity.rank, state->group, reordering.seqs,
                                places[state->group.key])) {
        culprit = rank;
        earliest = &reordering;
      }
    }
  }
  if (culprit == nullptr) return std::nullopt;
  return Describe(job, *culprit, *earliest);
}

}  // namespace stepwatch
