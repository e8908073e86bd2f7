#include "watch/bulletins.h"

#include <algorithm>
#include <type_traits>

#include "analysis/step_log.h"

namespace stepwatch {
namespace {

// A TCPStore takes values of up to 8 MiB, and one more rank must fit.
constexpr size_t kFullBulletinBytes = 3 << 20;
constexpr size_t kMostStepsAmended = 64;
// The judge keeps up to three times as many, of 64 bytes each.
constexpr size_t kRecentStepsOfAllCopies = 1 << 20;
constexpr size_t kFewestRecentSteps = 64;

constexpr size_t kDigestFields = std::tuple_size_v<decltype(Digest().Fields())>;
static_assert(kDigestFields <= 64);

// Calls `visit(index, field)`.
template <class SomeDigest, class Visit>
void ForEachField(SomeDigest& digest, Visit visit) {
  size_t index = 0;
  std::apply([&](auto&... field) { (visit(index++, field), ...); }, digest.Fields());
}

template <class Field, class Wanted>
constexpr bool kIs = std::is_same_v<std::remove_cvref_t<Field>, Wanted>;

auto KindOf(const TimingLog& log) { return std::tuple(log.group, log.op, log.size_class); }

// One by one, so that all copies thin out the same steps, however they were batched.
void AddSteps(const std::vector<StepSummary>& steps, Digest& copy) {
  const size_t recent = std::clamp(kRecentStepsOfAllCopies / std::max(copy.identity.world_size, 1),
                                   kFewestRecentSteps, kRecentSteps);
  for (const StepSummary& step : steps) {
    if (copy.summaries.empty() || step.ordinal > copy.summaries.back().ordinal) {
      KeepStep(copy, step, recent);
      continue;
    }
    const auto held =
        std::ranges::lower_bound(copy.summaries, step.ordinal, {}, &StepSummary::ordinal);
    if (held != copy.summaries.end() && held->ordinal == step.ordinal) *held = step;
  }
}

void AddTimings(std::vector<TimingLog> logs, Digest& copy) {
  for (TimingLog& log : logs) {
    const std::vector<Timing> added = std::exchange(log.timings, {});
    const auto held = std::ranges::find(copy.timing_logs, KindOf(log), KindOf);
    if (held != copy.timing_logs.end() && held->first_step == log.first_step) {
      log.timings = std::move(held->timings);
      log.thinning = held->thinning;
    }
    const uint32_t next_seq = log.timings.empty() ? 0 : log.timings.back().seq + 1;
    for (const Timing& timing : added) {
      if (timing.seq >= next_seq) KeepTiming(log, timing, copy.identity.world_size);
    }
  }
  copy.timing_logs = std::move(logs);
}

NodeName NameOf(std::span<const Digest* const> ranks) {
  const Identity& first = ranks.front()->identity;
  std::vector<int32_t> numbers;
  for (const Digest* rank : ranks) numbers.push_back(rank->identity.rank);
  return {first.origin.node, first.host, first.origin.pod, Members::Of(numbers)};
}

}  // namespace

std::vector<StepSummary> BulletinWriter::NewSteps(const Digest& digest, Sent& sent) {
  const std::vector<StepSummary>& all = digest.summaries;
  std::vector<StepSummary> steps(
      std::ranges::lower_bound(all, sent.next_ordinal, {}, &StepSummary::ordinal), all.end());
  if (steps.empty()) return steps;
  // The latest go again, since their CPU delays are filled in later.
  const int64_t end = steps.back().ordinal + 1;
  sent.next_ordinal = digest.cpu_delays ? std::clamp<int64_t>(digest.totals.next_cpu_ordinal,
                                                              end - kMostStepsAmended, end)
                                        : end;
  return steps;
}

std::vector<TimingLog> BulletinWriter::NewTimings(const Digest& digest, Sent& sent) {
  std::vector<TimingLog> logs = digest.timing_logs;
  const auto before = std::exchange(sent.next_seqs, {});
  for (TimingLog& log : logs) {
    if (!log.timings.empty()) sent.next_seqs[KindOf(log)] = log.timings.back().seq + 1;
    if (const auto next = before.find(KindOf(log)); next != before.end()) {
      std::erase_if(log.timings, [&](const Timing& timing) { return timing.seq < next->second; });
    }
  }
  return logs;
}

RankNews BulletinWriter::Changes(const Digest& digest, Detail detail, Sent& sent) {
  RankNews news{.rank = digest.identity.rank};
  sent.fields.resize(kDigestFields);
  std::string bytes;
  ForEachField(digest, [&](size_t index, const auto& field) {
    const void* address = &field;
    const bool is_pulse = address == &digest.tick || address == &digest.progress_ns;
    // A copy does its own thinning.
    if ((detail == Detail::kPulse && !is_pulse) || address == &digest.thinning) return;
    bytes.clear();
    if constexpr (kIs<decltype(field), std::vector<StepSummary>>) {
      Encoder(bytes).Put(NewSteps(digest, sent));
    } else if constexpr (kIs<decltype(field), std::vector<TimingLog>>) {
      Encoder(bytes).Put(NewTimings(digest, sent));
    } else {
      Encoder(bytes).Put(field);
    }
    if (bytes == sent.fields[index]) return;
    news.fields |= uint64_t{1} << index;
    news.bytes += sent.fields[index] = bytes;
  });
  return news;
}

std::string BulletinWriter::Write(std::span<const Digest* const> ranks, Detail detail,
                                  const NodeState& state) {
  Bulletin bulletin{NameOf(ranks), ++serial_, state};
  if (detail == Detail::kAll) is_complete_ = true;
  size_t size = 0;
  for (const Digest* rank : detail == Detail::kNone ? ranks.first(0) : ranks) {
    const bool is_new = !sent_.contains(rank->identity.rank);
    const bool is_wanted = detail == Detail::kAll || is_new;
    const bool fits = size < kFullBulletinBytes;
    is_complete_ &= fits || !is_wanted;
    if (is_new && !fits) continue;
    bulletin.ranks.push_back(Changes(*rank, is_wanted && fits ? Detail::kAll : Detail::kPulse,
                                     sent_[rank->identity.rank]));
    size += bulletin.ranks.back().bytes.size();
  }
  // The judge must not act on an order's being done before it has the outcome.
  if (is_complete_) completed_ = state;
  bulletin.state = completed_;
  std::string bytes;
  Encoder(bytes).Put(bulletin);
  return bytes;
}

void ApplyNews(const RankNews& news, Digest& copy) {
  Decoder decoder(news.bytes);
  ForEachField(copy, [&](size_t index, auto& field) {
    using Field = std::remove_cvref_t<decltype(field)>;
    if ((news.fields >> index & 1) == 0) return;
    if constexpr (kIs<Field, std::vector<StepSummary>>) {
      AddSteps(decoder.Read<Field>(), copy);
    } else if constexpr (kIs<Field, std::vector<TimingLog>>) {
      AddTimings(decoder.Read<Field>(), copy);
    } else {
      field = decoder.Read<Field>();
    }
  });
}

}  // namespace stepwatch
