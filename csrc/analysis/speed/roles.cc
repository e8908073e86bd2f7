#include "analysis/speed/roles.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr ptrdiff_t kStepsConsulted = 15;

// For each rank, one that stands for all that messages connect it with.
std::vector<int32_t> Connect(const Job& job) {
  std::vector<int32_t> parent(job.size());
  std::iota(parent.begin(), parent.end(), 0);
  const auto root = [&](int32_t rank) {
    while (parent[rank] != rank) rank = parent[rank] = parent[parent[rank]];
    return rank;
  };
  for (const Digest* rank : job.by_rank) {
    if (rank == nullptr) continue;
    for (const int32_t partner : rank->step_partners.recurring) {
      if (partner >= 0 && partner < job.size()) parent[root(partner)] = root(rank->identity.rank);
    }
  }
  for (int32_t rank = 0; rank < job.size(); ++rank) parent[rank] = root(rank);
  return parent;
}

// By root: 0 for a pipeline that is seen whole. Places in a piece of one count from wherever it was
// cut, so they mean the same only in pieces of the same shape.
std::vector<uint32_t> ShapesOfPieces(const StepTable& table, const std::vector<int32_t>& roots) {
  std::vector<uint32_t> shapes(roots.size());
  std::vector<uint8_t> is_cut(roots.size());
  for (const Column& column : table.columns) {
    uint64_t shape = 0;
    for (const int32_t partner : column.digest->step_partners.recurring) {
      shape += Mix(partner - column.rank);
      is_cut[roots[column.rank]] |= table.job->Find(partner) == nullptr;
    }
    shapes[roots[column.rank]] = static_cast<uint32_t>(Mix(shapes[roots[column.rank]] + shape)) | 1;
  }
  for (size_t root = 0; root < roots.size(); ++root) shapes[root] *= is_cut[root];
  return shapes;
}

}  // namespace

const StepSummary& UsualStep(const Digest& rank, int64_t last_ordinal) {
  const auto first = rank.summaries.begin();
  auto end = rank.summaries.end();
  while (end - 1 != first && (end - 1)->ordinal > last_ordinal) --end;
  const std::span<const StepSummary> steps(end - std::min(end - first, kStepsConsulted), end);
  const StepSummary* usual = &steps.front();
  ptrdiff_t most = 0;
  for (const StepSummary& step : steps) {
    const ptrdiff_t count = std::ranges::count(steps, step.pattern, &StepSummary::pattern);
    if (count > most) std::tie(usual, most) = std::pair(&step, count);
    if (2 * most > std::ssize(steps)) break;
  }
  return *usual;
}

void InferRoles(StepTable& table) {
  const std::vector<int32_t> roots = Connect(*table.job);
  // Middle stages of a pipeline look alike in every other way, and may hold different layers.
  std::vector<int32_t> places(roots.size());
  std::vector<int32_t> seen(roots.size());
  for (size_t rank = 0; rank < roots.size(); ++rank) places[rank] = seen[roots[rank]]++;
  const std::vector<uint32_t> shapes =
      table.sees_all_ranks ? std::vector<uint32_t>(roots.size()) : ShapesOfPieces(table, roots);
  // The same steps on all ranks, though some are ahead.
  int64_t last_ordinal = INT64_MAX;
  for (const Column& column : table.columns) {
    last_ordinal = std::min(last_ordinal, column.digest->summaries.back().ordinal);
  }

  std::map<std::tuple<std::string_view, int32_t, uint32_t>, size_t> roles;
  std::vector<size_t> pipelines(roots.size(), SIZE_MAX);
  for (size_t index = 0; index < table.columns.size(); ++index) {
    Column& column = table.columns[index];
    const std::string_view given = column.digest->role;
    const StepSummary& usual = UsualStep(*column.digest, last_ordinal);
    const int32_t place = usual.messages > 0 ? places[column.rank] : -1;
    const uint32_t shape = shapes[roots[column.rank]];
    const auto key =
        given.empty() ? std::tuple(given, place, usual.pattern + shape) : std::tuple(given, 0, 0U);
    const auto [entry, is_new] = roles.try_emplace(key, table.roles.size());
    if (is_new) {
      table.roles.push_back({given.empty() && place >= 0 && shape == 0
                                 ? absl::StrCat("stage ", place)
                                 : std::string(given)});
    }
    column.role = entry->second;
    table.roles[column.role].columns.push_back(index);

    size_t alone = SIZE_MAX;
    size_t& pipeline = place >= 0 ? pipelines[roots[column.rank]] : alone;
    if (pipeline == SIZE_MAX) {
      pipeline = table.pipelines.size();
      table.pipelines.emplace_back();
    }
    table.pipelines[pipeline].columns.push_back(index);
  }
  for (RoleMembers& role : table.roles) {
    if (!role.name.empty()) continue;
    role.name = table.roles.size() == 1 ? "all" : RankList(table.RanksOf(role.columns));
  }
}

void SplitOff(StepTable& table, RoleMembers part) {
  RoleMembers& rest = table.roles[table.columns[part.columns[0]].role];
  std::erase_if(rest.columns,
                [&](size_t column) { return std::ranges::binary_search(part.columns, column); });
  if (table.roles.size() == 1) {
    rest.name = "the others";
  } else {
    absl::StrAppend(&part.name, " in ", rest.name);
  }
  for (const size_t column : part.columns) table.columns[column].role = table.roles.size();
  table.roles.push_back(std::move(part));
}

}  // namespace stepwatch
