#include "analysis/speed/transfers.h"

#include <algorithm>
#include <array>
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
constexpr double kSlowerThanItsLike = 1.5;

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

Transfers::Transfers(const StepTable& table) : is_complete_(table.sees_all_ranks) {
  if (table.job == nullptr) return;
  absl::flat_hash_map<std::tuple<uint64_t, Op, uint8_t>, uint32_t> indices;
  for (const Column& column : table.columns) {
    const Digest& rank = *column.digest;

    is_complete_ &= rank.timing_logs.size() < kMostTimingLogs;
    for (const TimingLog& log : rank.timing_logs) {
      const GroupState* state = ById(rank.groups, log.group);
      is_complete_ &= state != nullptr;
      if (state == nullptr) continue;
      const auto [entry, is_new] =
          indices.try_emplace({state->group.key, log.op, log.size_class}, kinds_.size());
      memberships_.push_back(entry->second);
      if (is_new) {
        std::vector<Shared>& timings = storage_.emplace_back(log.timings.size());
        std::ranges::transform(log.timings, timings.begin(), [](const Timing& timing) {
          return Shared{timing, timing.seconds, 1};
        });
        kinds_.push_back({&state->group, &log, state->group.members.size(), timings});
      } else {
        Merge(kinds_[entry->second], log);
      }
    }
    membership_ends_.push_back(memberships_.size());
  }
  for (Kind& kind : kinds_) {
    if (kind.members == 1) {  // nothing is transferred
      kind.timings = {};
      continue;
    }
    const auto partial = std::ranges::remove_if(
        kind.timings, [&](const Shared& shared) { return shared.holders != kind.members; });
    kind.timings = kind.timings.first(kind.timings.size() - partial.size());
    // One that some members have not got to yet is no gap.
    is_complete_ &= !kind.timings.empty() || kind.log->last_step - kind.log->first_step <= 2;
  }
}

void Transfers::Merge(Kind& kind, const TimingLog& log) {
  auto shared = kind.timings.begin();
  for (const Timing& timing : log.timings) {
    while (shared != kind.timings.end() && shared->least.seq < timing.seq) ++shared;
    if (shared == kind.timings.end()) return;
    if (shared->least.seq != timing.seq) continue;
    shared->least.seconds = std::min(shared->least.seconds, timing.seconds);
    shared->least.exposed = std::min(shared->least.exposed, timing.exposed);
    shared->least.bytes += timing.bytes;
    shared->seconds += timing.seconds;
    ++shared->holders;
  }
}

Transfers::Timings Transfers::Within(const Kind& kind, Steps steps) {
  const Timings all = kind.timings;
  const auto first = std::ranges::partition_point(
      all, [&](const Shared& shared) { return shared.least.ordinal < steps.front().ordinal; });
  const auto last = std::partition_point(first, all.end(), [&](const Shared& shared) {
    return shared.least.ordinal <= steps.back().ordinal;
  });
  return first == last && first != all.begin() && first != all.end() ? all : Timings(first, last);
}

double Transfers::Exposed(const Kind& kind, Timings timings) {
  const int64_t steps = std::max<int64_t>(kind.log->last_step - kind.log->first_step + 1, 1);
  return CappedMean(timings, [](const Shared& shared) { return shared.least.exposed; }) *
         static_cast<double>(kind.log->count) / static_cast<double>(steps);
}

const std::vector<float>& Transfers::Exposed(Steps steps) const {
  const auto [entry, is_new] = exposed_.try_emplace({steps.front().ordinal, steps.back().ordinal});
  for (size_t kind = 0; is_new && kind < kinds_.size(); ++kind) {
    entry->second.push_back(static_cast<float>(Exposed(kinds_[kind], Within(kinds_[kind], steps))));
  }
  return entry->second;
}

double Transfers::ExposedSeconds(Steps steps) const {
  const double by_last = MeanOf(steps, &StepRow::least_wait);
  if (!is_complete_ || kinds_.empty()) return by_last;
  // All wait for the rank whose groups are slowest.
  const std::vector<float>& exposed = Exposed(steps);
  double most = 0;
  for (size_t next = 0; const size_t end : membership_ends_) {
    double sum = 0;
    for (; next < end; ++next) sum += exposed[memberships_[next]];
    most = std::max(most, sum);
  }
  return most < kClearlyLess * by_last ? most : by_last;
}

Transfer Transfers::Summarise(const Kind& kind, Timings timings) {
  Transfer transfer{.group = kind.group->name,
                    .members = kind.group->members,
                    .op = kind.log->op,
                    .size_class = kind.log->size_class,
                    .count = kind.log->count,
                    .exposed = Exposed(kind, timings)};
  const auto members = static_cast<double>(kind.members);
  thread_local std::vector<float> seconds;
  seconds.clear();
  double late = 0;
  for (const Shared& shared : timings) {
    transfer.bytes += shared.least.bytes;
    if (!(shared.least.seconds > 0)) continue;
    seconds.push_back(shared.least.seconds);
    late += shared.seconds - members * shared.least.seconds;
  }
  transfer.bytes /= members * static_cast<double>(timings.size());
  if (seconds.empty()) return transfer;
  Transfer::Durations& durations = transfer.durations.emplace(Transfer::Durations{
      .samples = std::ssize(seconds),
      .late = std::max(late, 0.0) / members / static_cast<double>(seconds.size())});
  if (const size_t third = seconds.size() / 3; third >= kFewestForAChange) {
    const std::span<const float> all = seconds;
    durations.change = Median(all.last(third)) / Median(all.first(third)) - 1;
  }
  const std::array<double, 3> percentiles = Percentiles(seconds);
  std::tie(durations.p50, durations.p90, durations.p99) = std::tuple_cat(percentiles);
  const auto [size, bus] = Factors(transfer.op, members);
  if (size * transfer.bytes > 0) {
    durations.algorithm_bandwidth = size * transfer.bytes / durations.p50;
    durations.bus_bandwidth = bus * *durations.algorithm_bandwidth;
  }
  return transfer;
}

std::vector<Transfer> Transfers::Summarise() const {
  std::vector<Transfer> transfers;
  std::vector<std::pair<double, size_t>> order;
  transfers.reserve(kinds_.size());
  for (const Kind& kind : kinds_) {
    if (kind.timings.empty()) continue;
    const Transfer& transfer = transfers.emplace_back(Summarise(kind, kind.timings));
    const auto steps = static_cast<double>(kind.log->last_step - kind.log->first_step + 1);
    order.emplace_back(-transfer.exposed * steps, order.size());
  }
  std::ranges::sort(order);
  std::vector<Transfer> sorted;
  sorted.reserve(transfers.size());
  for (const auto& [weight, index] : order) sorted.push_back(std::move(transfers[index]));
  return sorted;
}

std::optional<Transfer> Transfers::Heaviest(Steps steps) const {
  const Kind* heaviest = nullptr;
  float most = 0;
  for (size_t index = 0; const float exposed : Exposed(steps)) {
    const Kind& kind = kinds_[index++];
    if (exposed > most && Within(kind, steps).size() >= kFewestForAChange) {
      std::tie(heaviest, most) = std::pair(&kind, exposed);
    }
  }
  if (heaviest == nullptr) return std::nullopt;
  return Summarise(*heaviest, Within(*heaviest, steps));
}

std::optional<SlowTransfer> Transfers::MostSlowed(Steps before, Steps after) const {
  const std::vector<float>& then = Exposed(before);
  const std::vector<float>& now = Exposed(after);
  const Kind* slowed = nullptr;
  float most = 0;
  for (size_t index = 0; index < kinds_.size(); ++index) {
    if (now[index] - then[index] <= most || Within(kinds_[index], before).empty()) continue;
    most = now[index] - then[index];
    slowed = &kinds_[index];
  }
  if (slowed == nullptr) return std::nullopt;
  return SlowTransfer{Summarise(*slowed, Within(*slowed, before)),
                      Summarise(*slowed, Within(*slowed, after))};
}

// Groups that run as many collectives of one size, among ranks that are spaced alike.
std::optional<SlowTransfer> Transfers::SlowestAmongItsLike(Steps steps) const {
  const std::vector<float>& exposed = Exposed(steps);
  absl::flat_hash_map<std::tuple<Op, uint8_t, int64_t, int32_t>, std::vector<size_t>> families;
  for (size_t index = 0; index < kinds_.size(); ++index) {
    const Kind& kind = kinds_[index];
    if (kind.log->op == Op::kAllToAll || kind.timings.size() < kFewestStepsCompared) continue;
    families[{kind.log->op, kind.log->size_class, kind.members, kind.group->members.runs[0].stride}]
        .push_back(index);
  }
  std::optional<SlowTransfer> slowest;
  for (auto& [shape, family] : families) {
    const auto by_exposed = [&](size_t index) { return exposed[index]; };
    const auto middle = family.begin() + (std::ssize(family) - 1) / 2;
    std::ranges::nth_element(family, middle, {}, by_exposed);
    const Kind& usual = kinds_[*middle];
    const Kind& slow = kinds_[*std::ranges::max_element(family, {}, by_exposed)];
    if (std::min(Within(usual, steps).size(), Within(slow, steps).size()) < kFewestStepsCompared) {
      continue;
    }
    const SlowTransfer pair{Summarise(usual, Within(usual, steps)),
                            Summarise(slow, Within(slow, steps))};
    const bool is_slower =
        pair.usual.durations && pair.slow.durations &&
        pair.slow.durations->p50 / std::max(pair.slow.bytes, 1.0) >
            kSlowerThanItsLike * pair.usual.durations->p90 / std::max(pair.usual.bytes, 1.0);
    if (is_slower && (!slowest || pair.slow.exposed - pair.usual.exposed >
                                      slowest->slow.exposed - slowest->usual.exposed)) {
      slowest = pair;
    }
  }
  return slowest;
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

std::string DescribeFall(const Transfer& usual, const Transfer& slow) {
  return absl::StrCat(Describe(slow), " takes ", DescribeSpeed(slow), ", against ",
                      DescribeSpeed(usual));
}

}  // namespace stepwatch
