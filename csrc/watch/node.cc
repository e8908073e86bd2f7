#include "watch/node.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "analysis/speed/speed.h"

namespace stepwatch {
namespace {

constexpr size_t kSegmentBytesPerRank = 2 << 20;
constexpr int64_t kCpuDelaysEveryNs = kSecond / 2;
// Speed changes slowly, and judging it grows with the history, so with a long one it gets a
// thousandth of a core.
constexpr int64_t kRestPerSpeedPass = 1000;
constexpr int64_t kStepsOfAShortHistory = 256;
constexpr int64_t kLongestRestNs = 5 * kSecond;
// A monitor imports torch before it can report.
constexpr int64_t kTimeToReportNs = 10 * kSecond;
// Beyond this, the judge's own files would take too long to write.
constexpr int32_t kMostRanksCopied = 256;
constexpr int32_t kRanksOfASmallJob = 1024;

bool HasWorked(const Digest& rank) {
  return rank.next_event > 0 && (!rank.groups.empty() || rank.steps > 0);
}

}  // namespace

// A wrapper script may run a helper that imports torch before it runs the training script.
const WatchedProcess& Node::Rank::Deciding() const {
  return launched && !HasWorked(digester.digest()) ? *launched : process;
}

Node::Node(const std::filesystem::path& run, Origin origin, Limits limits, bool is_only_node)
    : journal_({run, origin.launch, origin.node}),
      origin_(std::move(origin)),
      limits_(limits),
      is_only_node_(is_only_node) {}

Node::Rank& Node::Insert(Identity identity) {
  if (!identity.is_possible()) {
    throw std::invalid_argument(absl::StrCat("rank ", identity.rank, " of ", identity.world_size,
                                             " is impossible; check RANK and WORLD_SIZE"));
  }
  identity.origin = origin_;
  world_size_ = std::max(world_size_, identity.world_size);
  const int64_t now_ns = MonotonicNs();
  Digest digest{.identity = identity, .tick = {.now_ns = now_ns}, .progress_ns = now_ns};
  const auto before = ranks_.find(identity.rank);
  digest.totals.began_ns =
      before != ranks_.end() ? before->second.digester.digest().totals.began_ns : now_ns;
  journal_.Append({identity.rank, digest});
  Rank rank{Digester(digest), WatchedProcess(ProcFs(), identity.pid)};
  if (before != ranks_.end()) rank.launched = std::move(before->second.launched);
  return ranks_.insert_or_assign(identity.rank, std::move(rank)).first->second;
}

void Node::Expect(const Identity& identity) {
  Rank& rank = ranks_.contains(identity.rank) ? ranks_.at(identity.rank) : Insert(identity);
  rank.launched.emplace(ProcFs(), identity.pid);
}

bool Node::Attach(const Identity& identity, int ring_fd) {
  auto ring = std::make_unique<RingReader>(ring_fd);
  if (const auto held = ranks_.find(identity.rank); held != ranks_.end()) {
    Poll(held->first, held->second);
    const Digest& digest = held->second.digester.digest();
    if (HasWorked(digest) || digest.teardown) return false;
  }
  Insert(identity).ring = std::move(ring);
  return true;
}

void Node::GiveUpOn(int32_t rank) {
  has_unrecorded_rank_ = true;
  if (ranks_.contains(rank)) Add(rank, Tick{.now_ns = MonotonicNs(), .events = 1});  // a gap
}

void Node::Poll(int32_t number, Rank& rank) {
  const Digest& digest = rank.digester.digest();
  const int64_t steps_before = digest.steps;
  std::optional<Exit> exit;
  if (!digest.exit) exit = rank.Deciding().CheckExit(MonotonicNs());
  // Drained after the check, so that nothing that a dead rank wrote is missed.
  if (rank.ring && !digest.exit) {
    RingReader::Drained drained = rank.ring->Drain(exit.has_value());
    for (const Note& note : drained.notes) Add(number, note);
    for (EventRun& run : drained.runs) {
      rank.digester.Apply(run);
      journal_.Append({number, std::move(run)});
    }
  }
  if (exit) Add(number, *exit);

  Tick tick = digest.tick;
  tick.now_ns = MonotonicNs();
  tick.events = digest.next_event;
  if (rank.ring) tick.poller_seen_ns = rank.ring->poller_seen_ns();
  if (!digest.exit && !digest.teardown) {
    const bool in_save = FindPhase(digest, PhaseKind::kCheckpoint) != nullptr;
    tick.wrote_ns =
        rank.process.LastFlowNs(tick.now_ns, in_save, IsBlockedIn(digest, PhaseKind::kLoad));
    // Only as a step ends: what follows the last one, such as the exit, is no part of it.
    if (digest.steps > steps_before && digest.left_ns == 0) {
      NoteCpuDelays(number, rank, tick.now_ns);
    }
  }
  rank.digester.Apply(tick);
}

void Node::NoteCpuDelays(int32_t number, Rank& rank, int64_t now_ns) {
  if (now_ns - rank.delays_read_ns < kCpuDelaysEveryNs) return;
  rank.delays_read_ns = now_ns;
  if (const std::optional<CpuDelays> delays = rank.process.ReadCpuDelays()) Add(number, *delays);
}

void Node::Poll() {
  for (auto& [number, rank] : ranks_) Poll(number, rank);
  if (journal_.IsFull(kSegmentBytesPerRank * ranks_.size())) {
    Flush({});
    journal_.BeginSegment(Snapshot());
  }
}

void Node::Add(int32_t rank, const Note& note) {
  ranks_.at(rank).digester.Apply(note);
  journal_.Append({rank, note});
}

void Node::ReportExit(int32_t number, int wait_status) {
  Rank& rank = ranks_.at(number);
  Poll(number, rank);
  const std::optional<Exit>& seen = rank.digester.digest().exit;
  if (!seen || !seen->status_known || (seen->code == 0 && seen->signal == 0)) {
    Add(number, rank.process.ExitWith(wait_status, seen ? seen->time_ns : MonotonicNs()));
  }
}

void Node::TearDown(Teardown::Reason reason, int signal) {
  Poll();
  for (const auto& [number, rank] : ranks_) {
    const Digest& digest = rank.digester.digest();
    if (!digest.exit || digest.teardown) Add(number, Teardown{digest.tick.now_ns, reason, signal});
  }
}

void Node::Announce(const std::string& finding_id, double unix_seconds) {
  if (detection_times_.emplace(finding_id, unix_seconds).second) {
    journal_.Append({.body = Announcement{finding_id, unix_seconds}});
    copies_are_due_ |= is_troubled_;
    has_told_of_trouble_ |= is_troubled_;
  }
}

std::vector<const Digest*> Node::Digests() const {
  std::vector<const Digest*> digests;
  for (const auto& [number, rank] : ranks_) digests.push_back(&rank.digester.digest());
  return digests;
}

int64_t Node::CountMishaps() const {
  auto count = static_cast<int64_t>(launcher_);
  for (const Digest* rank : Digests()) {
    count += (rank->failed_ns != 0) + (rank->left_ns != 0) + rank->raised.has_value() +
             rank->teardown.has_value() + rank->exit.has_value();
  }
  return count;
}

bool Node::HasUrgentNews() const {
  return CountMishaps() != mishaps_told_ || !bulletins_.is_complete();
}

std::string Node::WriteBulletin(Detail detail, int64_t orders_done, bool is_last) {
  const std::vector<const Digest*> ranks = Digests();
  if (detail == Detail::kAll) mishaps_told_ = CountMishaps();
  const bool has_left = std::ranges::all_of(
      ranks, [](const Digest* rank) { return rank->left_ns != 0 || rank->exit; });
  return bulletins_.Write(ranks, detail,
                          {orders_done, launcher_, has_unrecorded_rank_, has_left, is_last});
}

int64_t Node::CountUnseenRanks() const {
  return world_size_ - static_cast<int64_t>(ranks_.size() + others_.CountRanks());
}

void Node::Listen() {
  for (const Digest* rank : Digests()) {
    // An aborted kernel returns, so steps may end after a failure.
    if (rank->failed_ns == 0)
      sound_steps_ = std::max(sound_steps_, rank->steps - rank->steps_ahead);
  }
  others_.Listen(MonotonicNs(), sound_steps_);
}

Contacts Node::Testify() const {
  Contacts contacts = others_.Testify(is_closing_);
  contacts.witness = origin_.node;
  contacts.is_judge = ranks_.contains(0);
  return contacts;
}

// Whether ranks with no record may be at work, as opposed to not having started.
bool Node::MayRunElsewhere(const Job& job) const {
  if (std::ranges::count(job.by_rank, nullptr) == 0) return false;
  if (others_.empty()) return !is_only_node_;
  // On a device, a rank may leave init_process_group and enqueue more before all have come.
  const auto has_met_a_peer = [](const GroupState& group) {
    return std::ranges::any_of(group.operations, [](const Operation& operation) {
      return operation.op != Op::kJoin && operation.state == OpState::kFinished;
    });
  };
  const auto has_trained = [&](const Digest* rank) {
    return rank != nullptr &&
           (rank->steps > rank->steps_ahead || std::ranges::any_of(rank->groups, has_met_a_peer));
  };
  return !job.has_copies || std::ranges::any_of(job.by_rank, has_trained) ||
         MonotonicNs() - others_.latest_arrival_ns() < kTimeToReportNs;
}

Job Node::WholeJob() const {
  Job job = JobOf(Digests(), limits_);
  job.launchers = launcher_;
  if (others_.AddTo(job) || has_unrecorded_rank_) {
    job.limits.hang_timeout_ns = job.limits.startup_timeout_ns = 0;
  }
  job.contacts = {Testify()};
  job.has_other_nodes = MayRunElsewhere(job);
  return job;
}

const Verdict& Node::SpeedOf(const Job& job) {
  if (const int64_t now_ns = MonotonicNs(); now_ns >= speed_is_due_ns_) {
    speed_ = JudgeSpeed(job, true);
    const bool is_small = Steps() < kStepsOfAShortHistory && job.size() <= kRanksOfASmallJob;
    const int64_t rest_ns = std::min(kRestPerSpeedPass * (MonotonicNs() - now_ns), kLongestRestNs);
    speed_is_due_ns_ = is_small ? 0 : now_ns + rest_ns;
  }
  return speed_;
}

Verdict Node::Judge(Scope scope) {
  const Job job = WholeJob();
  Verdict verdict = scope == Scope::kPresent ? stepwatch::Judge(job, scope, SpeedOf(job))
                                             : stepwatch::Judge(job, scope);
  is_troubled_ = verdict.is_troubled;
  if (!is_troubled_) copies_are_due_ |= std::exchange(has_told_of_trouble_, false);
  StampDetectionTimes(verdict, detection_times_);
  return verdict;
}

int64_t Node::Steps() const {
  int64_t steps = 0;
  for (const auto& [number, rank] : ranks_) steps = std::max(steps, rank.digester.digest().steps);
  return steps;
}

Ranks Node::Numbers() const {
  Ranks numbers;
  for (const auto& [number, rank] : ranks_) numbers.push_back(number);
  return numbers;
}

std::map<int32_t, int32_t> Node::Running() const {
  std::map<int32_t, int32_t> running;
  for (const auto& [number, rank] : ranks_) {
    const Digest& digest = rank.digester.digest();
    if (!digest.exit) running[number] = digest.identity.pid;
  }
  return running;
}

std::vector<int> Node::WakeDescriptors() const {
  std::vector<int> descriptors;
  for (const auto& [number, rank] : ranks_) {
    const Digest& digest = rank.digester.digest();
    const int fd = rank.Deciding().wake_fd();
    if (!digest.exit && fd >= 0) descriptors.push_back(fd);
  }
  return descriptors;
}

std::vector<Chunk> Node::Snapshot() const {
  std::vector<Chunk> chunks = {{.body = limits_}};
  for (const auto& [id, time] : detection_times_) {
    chunks.push_back({.body = Announcement{id, time}});
  }
  for (const auto& [number, rank] : ranks_) chunks.push_back({number, rank.digester.digest()});
  std::ranges::move(Copies(), std::back_inserter(chunks));
  return chunks;
}

// The records of other nodes may never be seen again, least of all that of a lost one.
std::vector<Chunk> Node::Copies() const {
  Contacts contacts = Testify();
  contacts.voids_copies = true;
  const bool of_all = (is_closing_ || has_told_of_trouble_) && world_size_ <= kMostRanksCopied;
  std::vector<Chunk> chunks = others_.Copies(!of_all, kMostRanksCopied);
  chunks.insert(chunks.begin(), {.body = std::move(contacts)});
  return chunks;
}

void Node::JournalContacts() {
  const size_t unheard = others_.CountUnheard();
  copies_are_due_ |= std::exchange(unheard_journalled_, unheard) != unheard;
  if (std::exchange(copies_are_due_, false)) {
    for (const Chunk& chunk : Copies()) journal_.Append(chunk);
  } else {
    journal_.Append({.body = Testify()});
  }
}

bool Node::Flush(std::chrono::nanoseconds patience) {
  if (ranks_.empty()) return true;
  if (!journal_.HasSegment()) journal_.BeginSegment(Snapshot());
  for (const auto& [number, rank] : ranks_) {
    journal_.Append({number, Note(rank.digester.digest().tick)});
  }
  if (!others_.empty()) JournalContacts();
  return journal_.Flush(patience);
}

bool Node::Close(std::chrono::nanoseconds patience) {
  is_closing_ = true;
  if (ranks_.empty()) return true;
  if (!journal_.HasSegment()) journal_.BeginSegment(Snapshot());
  // A closing snapshot makes up for any damage before it.
  for (const Chunk& chunk : Snapshot()) journal_.Append(chunk);
  return journal_.Close(patience);
}

}  // namespace stepwatch
