#include "analysis/speed/transfers.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "analysis/statistics.h"
#include "analysis/words.h"

namespace stepwatch {
namespace {

constexpr size_t kFewestForAChange = 4;
// The sample is rougher than the steps' own sums, so it must differ clearly to overrule them.
constexpr double kClearlyLess = 0.7;

// The bytes that count for the algorithm's bandwidth, and the bus's share of them.
std::pair<double, double> Factors(Op op, double members) {
  const double others = (members - 1) / members;
  switch (op) {
    case Op::kAllReduce:
      return {1, 2 * others};
    case Op::kAllGather:
    case Op::kReduceScatter:
    case Op::kAllToAll:
      return {1, others};
    case Op::kGather:
    case Op::kScatter:
      return {members, others};  // recorded by one member's part
    case Op::kBroadcast:
    case Op::kReduce:
      return {1, 1};
    default:
      return {0, 0};
  }
}

}  // namespace

Transfers::Transfers(const StepTable& table) : table_(table), is_complete_(table.sees_all_ranks) {
  absl::flat_hash_map<std::tuple<uint64_t, Op, uint8_t>, size_t> indices;
  for (const Column& column : table.columns) {
    if (column.digest == nullptr) continue;
    is_complete_ &= column.digest->timing_logs.size() < kMostTimingLogs;
    for (const TimingLog& log : column.digest->timing_logs) {
      const GroupState* state = ById(column.digest->groups, log.group);
      is_complete_ &= state != nullptr && !state->group.members.runs.empty();
      if (state == nullptr || state->group.members.size() < 2) continue;
      const auto [entry, is_new] =
          indices.try_emplace({state->group.key, log.op, log.size_class}, kinds_.size());
      if (is_new) kinds_.push_back({&state->group, &log});
      Merge(kinds_[entry->second], log);
    }
  }
  for (Kind& kind : kinds_) {
    const int64_t members = kind.group->members.size();
    std::erase_if(kind.timings, [&](const Shared& shared) { return shared.holders != members; });
    for (Shared& shared : kind.timings) {
      shared.least.bytes /= static_cast<float>(members);
      shared.mean_seconds /= static_cast<float>(members);
    }
  }
  // One that all members have not got to yet is no gap.
  is_complete_ &= std::ranges::none_of(kinds_, [](const Kind& kind) {
    return kind.timings.empty() && kind.log->last_step - kind.log->first_step > 2;
  });
  std::erase_if(kinds_, [](const Kind& kind) { return kind.timings.empty(); });
}

void Transfers::Merge(Kind& kind, const TimingLog& log) {
  if (kind.log == &log) {
    kind.timings.reserve(log.timings.size());
    for (const Timing& timing : log.timings) kind.timings.push_back({timing, timing.seconds, 1});
    return;
  }
  auto shared = kind.timings.begin();
  for (const Timing& timing : log.timings) {
    while (shared != kind.timings.end() && shared->least.seq < timing.seq) ++shared;
    if (shared == kind.timings.end()) return;
    if (shared->least.seq != timing.seq) continue;
    shared->least.seconds = std::min(shared->least.seconds, timing.seconds);
    shared->least.exposed = std::min(shared->least.exposed, timing.exposed);
    shared->least.bytes += timing.bytes;
    shared->mean_seconds += timing.seconds;
    ++shared->holders;
  }
}

std::span<const Transfers::Shared> Transfers::Within(const Kind& kind, Rows rows) const {
  const auto ordinal = [](const Shared& shared) { return int64_t{shared.least.ordinal}; };
  const auto first = std::ranges::partition_point(kind.timings, [&](const Shared& shared) {
    return ordinal(shared) < table_.rows[rows.begin].ordinal;
  });
  const auto last = std::partition_point(first, kind.timings.end(), [&](const Shared& shared) {
    return ordinal(shared) <= table_.rows[rows.end - 1].ordinal;
  });
  const bool is_amid = first != kind.timings.begin() && first != kind.timings.end();
  return first == last && is_amid ? std::span(kind.timings) : std::span(first, last);
}

double Transfers::Exposed(const Kind& kind, std::span<const Shared> timings) {
  std::vector<float> exposed;
  for (const Shared& shared : timings) exposed.push_back(shared.least.exposed);
  const int64_t steps = std::max<int64_t>(kind.log->last_step - kind.log->first_step + 1, 1);
  return CappedMean(exposed) * static_cast<double>(kind.log->count) / static_cast<double>(steps);
}

double Transfers::ExposedSeconds(Rows rows) const {
  const double by_last = CappedMean(table_.Series(&StepRow::least_wait, rows));
  if (!is_complete_ || kinds_.empty()) return by_last;
  double sampled = 0;
  for (const Kind& kind : kinds_) {
    sampled += Exposed(kind, Within(kind, rows)) * static_cast<double>(kind.group->members.size()) /
               static_cast<double>(table_.columns.size());
  }
  return sampled < kClearlyLess * by_last ? sampled : by_last;
}

Transfer Transfers::Summarise(const Kind& kind, std::span<const Shared> timings) {
  Transfer transfer{.group = kind.group->name,
                    .members = kind.group->members,
                    .op = kind.log->op,
                    .size_class = kind.log->size_class,
                    .count = kind.log->count,
                    .exposed = Exposed(kind, timings)};
  std::vector<float> bytes;
  std::vector<float> seconds;
  std::vector<float> rates;
  std::vector<float> late;
  for (const auto& [least, mean_seconds, holders] : timings) {
    bytes.push_back(least.bytes);
    if (!(least.seconds > 0)) continue;
    seconds.push_back(least.seconds);
    rates.push_back(least.bytes / least.seconds);
    late.push_back(std::max(mean_seconds - least.seconds, 0.0F));
  }
  transfer.bytes = Quantile(bytes, 0.5);
  if (seconds.empty()) return transfer;
  Transfer::Durations& durations = transfer.durations.emplace(
      Transfer::Durations{std::ssize(seconds), Median(seconds), Quantile(seconds, 0.9),
                          Quantile(seconds, 0.99), CappedMean(late)});
  const auto [size, bus] = Factors(transfer.op, static_cast<double>(transfer.members.size()));
  if (size * transfer.bytes > 0) {
    durations.algorithm_bandwidth = size * Median(rates);
    durations.bus_bandwidth = bus * *durations.algorithm_bandwidth;
  }
  if (const size_t third = seconds.size() / 3; third >= kFewestForAChange) {
    const std::span<const float> all = seconds;
    durations.change = Median(all.last(third)) / Median(all.first(third)) - 1;
  }
  return transfer;
}

std::vector<Transfer> Transfers::Summarise() const {
  std::vector<Transfer> transfers;
  for (const Kind& kind : kinds_) transfers.push_back(Summarise(kind, kind.timings));
  const auto in_all = [](const Transfer& transfer) {
    return std::pair(transfer.exposed * static_cast<double>(std::min<int64_t>(transfer.count, 16)),
                     transfer.bytes);
  };
  std::ranges::stable_sort(transfers, std::greater(), in_all);
  return transfers;
}

std::optional<Transfer> Transfers::Heaviest(Rows rows) const {
  const Kind* heaviest = nullptr;
  double most = 0;
  for (const Kind& kind : kinds_) {
    const std::span<const Shared> timings = Within(kind, rows);
    const double exposed = timings.size() < kFewestForAChange ? 0 : Exposed(kind, timings);
    if (exposed > most) std::tie(heaviest, most) = std::pair(&kind, exposed);
  }
  if (heaviest == nullptr) return std::nullopt;
  return Summarise(*heaviest, Within(*heaviest, rows));
}

std::optional<std::pair<Transfer, Transfer>> Transfers::MostSlowed(Rows before, Rows after) const {
  std::optional<std::pair<Transfer, Transfer>> slowed;
  double most = 0;
  for (const Kind& kind : kinds_) {
    const std::span<const Shared> then = Within(kind, before);
    const std::span<const Shared> now = Within(kind, after);
    const double growth = Exposed(kind, now) - Exposed(kind, then);
    if (then.empty() || growth <= most) continue;
    most = growth;
    slowed = {Summarise(kind, then), Summarise(kind, now)};
  }
  return slowed;
}

std::string Describe(const Transfer& transfer) {
  return absl::StrCat(std::string(OpName(transfer.op)),
                      transfer.bytes > 0 ? " of " + Bytes(transfer.bytes) : "", " in group ",
                      transfer.group, " (", RankList(transfer.members.List()), ")");
}

std::string DescribeSpeed(const Transfer& transfer) {
  if (!transfer.durations) return Duration(Nanoseconds(transfer.exposed)) + " of each step";
  const std::optional<double>& bus = transfer.durations->bus_bandwidth;
  return absl::StrCat(Duration(Nanoseconds(transfer.durations->p50)),
                      bus ? " (bus bandwidth " + Bytes(*bus) + "/s)" : "");
}

std::string DescribeFall(const Transfer& before, const Transfer& after) {
  return absl::StrCat(Describe(after), " takes ", DescribeSpeed(after), ", against ",
                      DescribeSpeed(before));
}

}  // namespace stepwatch
