#include "analysis/histories.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "analysis/mismatches.h"
#include "analysis/wait_graph.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

using Arrivals = std::vector<Arrival>;

// Gloo fails on such a mismatch, so only a device's sizes matter.
bool IsSized(const Operation& operation) {
  return operation.op == Op::kAllReduce && (operation.flags & kOnDevice) != 0;
}

// One that has not finished may yet be rejected, or hang and be told of as that.
bool IsComparable(const Operation& operation) {
  return operation.sizes_hash != 0 && operation.state == OpState::kFinished;
}

// The members that still hold this collective.
Arrivals At(const Arrivals& members, uint32_t seq) {
  Arrivals found;
  for (const Arrival& member : members) {
    const auto newest_first = member.group->operations | std::views::reverse;
    const auto operation = std::ranges::find_if(
        newest_first, [&](const Operation& held) { return held.seq == seq && IsComparable(held); });
    if (operation != newest_first.end()) found.push_back({member.rank, member.group, &*operation});
  }
  return found;
}

template <class Field>
bool Agree(const Arrivals& arrivals, Field field) {
  return std::ranges::all_of(arrivals, [&](const Arrival& arrival) {
    return std::invoke(field, *arrival.operation) == std::invoke(field, *arrivals[0].operation);
  });
}

// The keys of all groups but those whose members' histories are whole and end alike.
absl::flat_hash_set<uint64_t> GroupsInDoubt(const Job& job) {
  absl::flat_hash_map<uint64_t, uint32_t> hashes;
  absl::flat_hash_set<uint64_t> in_doubt;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    for (const GroupState& group : rank->groups) {
      const uint32_t first = hashes.try_emplace(group.group.key, group.sizes_hash).first->second;
      if (first == 0 || first != group.sizes_hash) in_doubt.insert(group.group.key);
    }
  }
  return in_doubt;
}

// For each group in doubt, its members, each at its latest comparable collective.
std::map<uint64_t, Arrivals> MembersByGroup(const Job& job) {
  const absl::flat_hash_set<uint64_t> in_doubt = GroupsInDoubt(job);
  if (in_doubt.empty()) return {};
  std::map<uint64_t, Arrivals> groups;
  std::vector<uint64_t> ambiguous;
  absl::flat_hash_map<uint64_t, const Digest*> last_holder;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    for (const GroupState& group : rank->groups) {
      const uint64_t key = group.group.key;
      if (!in_doubt.contains(key)) continue;
      // A name can be used again once its group is destroyed.
      if (std::exchange(last_holder[key], rank) == rank) ambiguous.push_back(key);
      const auto latest =
          std::find_if(group.operations.rbegin(), group.operations.rend(), IsComparable);
      if (latest != group.operations.rend()) {
        groups[key].push_back({rank->identity.rank, &group, &*latest});
      }
    }
  }
  for (const uint64_t key : ambiguous) groups.erase(key);
  return groups;
}

// The collective where the histories parted, if all members still hold it.
std::optional<Arrivals> FindParting(const Arrivals& differing) {
  std::optional<Arrivals> parting;
  for (uint32_t seq = differing[0].operation->seq;; --seq) {
    Arrivals arrivals = At(differing, seq);
    if (arrivals.size() < differing.size() || Agree(arrivals, &Operation::sizes_hash)) {
      return parting;
    }
    if (IsSized(*arrivals[0].operation) && !Agree(arrivals, TermsOf)) parting = std::move(arrivals);
  }
}

Finding DescribeForgotten(const Job& job, const Arrivals& differing) {
  std::map<uint32_t, Ranks> sides;
  for (const Arrival& arrival : differing) {
    sides[arrival.operation->sizes_hash].push_back(arrival.rank);
  }
  const Arrival& first = differing.front();
  Finding finding{.kind = "collective_mismatch", .ranks = RanksOf(differing)};
  std::string peers = "each other";
  for (const auto& [hash, side] : sides) {
    if (2 * side.size() <= differing.size()) continue;
    std::erase_if(finding.ranks,
                  [&](int32_t rank) { return std::ranges::binary_search(side, rank); });
    peers = RankList(side);
  }
  finding.summary =
      absl::StrCat(RanksWithHosts(job, finding.ranks), " differed from ", peers,
                   " in the size or type of an all_reduce of group ", first.group->group.name);
  finding.evidence.push_back(absl::StrCat("their running hashes of sizes and types differ at #",
                                          first.operation->seq, ", in step ",
                                          first.operation->step));
  finding.evidence.emplace_back("not seen: which operation it was, since too many have followed");
  finding.advice =
      "rerun with TORCH_DISTRIBUTED_DEBUG=DETAIL, which raises at that call; pass the same shape "
      "and type on every member.";
  return finding;
}

}  // namespace

void ExtendHistory(GroupState& group, Operation& collective) {
  if (collective.op == Op::kJoin) {
    group.sizes_hash = !group.group.members.runs.empty();
  } else if (collective.seq != group.next_seq || group.has_unseen_work) {
    EndHistory(group);
  }
  if (group.sizes_hash == 0) return;
  const uint64_t kind = static_cast<uint64_t>(collective.op) << 16 |
                        (collective.flags & kOnDevice) << 8 | (collective.tag & kCoalescedTag);
  group.kinds_hash = static_cast<uint16_t>(Mix(kind << 16 | group.kinds_hash));
  if (IsSized(collective)) {
    const uint64_t before = uint64_t{group.sizes_hash} << 8 | collective.dtype;
    group.sizes_hash = static_cast<uint32_t>(Mix(Mix(before) + collective.bytes)) | 1;
  }
  collective.kinds_hash = group.kinds_hash;
  collective.sizes_hash = group.sizes_hash;
}

void RetractHistory(GroupState& group, const Operation& collective) {
  const bool was_latest = group.sizes_hash != 0 && collective.seq + 1 == group.next_seq;
  EndHistory(group);
  for (const Operation& before : group.operations) {
    if (!was_latest || IsPointToPoint(before.op) || before.seq + 1 != collective.seq) continue;
    group.kinds_hash = before.kinds_hash;
    group.sizes_hash = before.sizes_hash;
  }
}

std::optional<Finding> FindSilentMismatch(const Job& job) {
  for (const auto& [key, members] : MembersByGroup(job)) {
    uint32_t common_seq = UINT32_MAX;
    for (const Arrival& member : members) common_seq = std::min(common_seq, member.operation->seq);
    const Arrivals arrivals = At(members, common_seq);
    if (Agree(arrivals, &Operation::sizes_hash) || !Agree(arrivals, &Operation::kinds_hash)) {
      continue;
    }

    const std::optional<Arrivals> parting = FindParting(arrivals);
    Finding finding = parting
                          ? DescribeDisagreement(job, {.waiting = *parting, .present = *parting})
                          : DescribeForgotten(job, arrivals);
    // Of the group alone, since what is known of the operation fades.
    finding.id = absl::StrCat("collective_mismatch-silent-", absl::Hex(key));
    finding.cause = "silent";
    finding.critical = true;
    finding.summary += "; it finished all the same, with corrupt results";
    return finding;
  }
  return std::nullopt;
}

}  // namespace stepwatch
