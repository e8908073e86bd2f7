#include "analysis/roles.h"

#include <map>
#include <numeric>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

const StepSummary& UsualStep(const Digest& rank) {
  absl::flat_hash_map<uint64_t, int> counts;
  const StepSummary* usual = &rank.summaries.front();
  int most = 0;
  for (const StepSummary& summary : rank.summaries) {
    if (++counts[summary.pattern] <= most) continue;
    ++most;
    usual = &summary;
  }
  return *usual;
}

// Each rank's place among the ranks that messages connect it with. Middle stages of a pipeline
// look alike in every other way, and may hold different layers by design.
std::vector<int32_t> PipelinePlaces(const Job& job) {
  std::vector<int32_t> parent(job.size());
  std::iota(parent.begin(), parent.end(), 0);
  const auto root = [&](int32_t rank) {
    while (parent[rank] != rank) rank = parent[rank] = parent[parent[rank]];
    return rank;
  };
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    for (const int32_t partner : rank->partners) {
      if (partner >= 0 && partner < job.size()) parent[root(partner)] = root(rank->identity.rank);
    }
  }
  std::vector<int32_t> places(job.size());
  std::vector<int32_t> seen(job.size());
  for (int32_t rank = 0; rank < job.size(); ++rank) places[rank] = seen[root(rank)]++;
  return places;
}

}  // namespace

std::vector<RoleMembers> InferRoles(const Job& job) {
  const std::vector<int32_t> places = PipelinePlaces(job);
  std::map<std::tuple<std::string, int32_t, uint64_t>, size_t> index_by_key;
  std::vector<RoleMembers> roles;
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr || rank->summaries.empty()) continue;
    const int32_t number = rank->identity.rank;
    const StepSummary& usual = UsualStep(*rank);
    const int32_t place = usual.messages > 0 ? places[number] : -1;
    const auto key = rank->role.empty() ? std::tuple(std::string(), place, usual.pattern)
                                        : std::tuple(rank->role, 0, uint64_t{0});
    const auto [entry, is_new] = index_by_key.emplace(key, roles.size());
    if (is_new) {
      roles.push_back({!rank->role.empty() ? rank->role
                       : place >= 0        ? absl::StrCat("stage ", place)
                                           : "",
                       {}});
    }
    roles[entry->second].ranks.push_back(number);
  }
  for (RoleMembers& role : roles) {
    if (role.name.empty()) role.name = roles.size() == 1 ? "all" : RankList(role.ranks);
  }
  return roles;
}

}  // namespace stepwatch
