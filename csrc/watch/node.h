// The monitor's view of one attempt on one node: it drains the ranks' rings into their digests
// and into the journal. On the node that judges, other nodes' digests join them. No method waits
// for storage beyond the patience that it is given.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "analysis/digester.h"
#include "analysis/verdict.h"
#include "record/journal.h"
#include "record/ring.h"
#include "telemetry/watched_process.h"
#include "watch/other_nodes.h"
#include "watch/report.h"

namespace stepwatch {

class Node {
 public:
  Node(const std::filesystem::path& run, Origin origin, Limits limits, bool is_only_node);

  // A process that the launcher has started, and that will attach once it imports torch.
  void Expect(const Identity& identity);
  // False if the rank is taken: by a process that still runs, or that has communicated.
  bool Attach(const Identity& identity, int ring_fd);

  // The rank runs on without recording, so its silence means nothing, and no timeout applies.
  void GiveUpOn(int32_t rank);

  void Poll();
  void Add(int32_t rank, const Note& note);
  // The launcher's own word on how its child ended.
  void ReportExit(int32_t rank, int wait_status);
  void TearDown(Teardown::Reason reason, int signal);
  void NoteLauncher(Launchers state) { launcher_ = state; }
  void Announce(const std::string& finding_id, double unix_seconds);

  // The rest of the exchange takes a node that has a rank.
  Cadence cadence() const { return Cadence::Of(world_size_, ranks_.size()); }
  std::string WriteBulletin(Detail detail, int64_t orders_done, bool is_last);
  // Whether some rank has failed, ended or begun to be stopped since the last whole bulletin.
  bool HasUrgentNews() const;
  BulletinWriter& bulletins() { return bulletins_; }
  void Receive(std::string_view bulletin) {
    others_.Receive(bulletin, world_size_, ranks_.size(), MonotonicNs());
  }
  // Once all that has arrived has been received.
  void Listen();
  OtherNodes& others() { return others_; }
  // Those that are neither here nor on a node that has reported.
  int64_t CountUnseenRanks() const;

  Verdict Judge(Scope scope);
  // How many steps the furthest rank has ended.
  int64_t Steps() const;
  Ranks Numbers() const;
  // The processes that still run, by rank.
  std::map<int32_t, int32_t> Running() const;
  std::vector<int> WakeDescriptors() const;

  bool Flush(std::chrono::nanoseconds patience);
  bool Close(std::chrono::nanoseconds patience);
  bool is_writing() const { return journal_.IsWriting(); }
  std::string storage_error() const { return journal_.error(); }

 private:
  struct Rank {
    Digester digester;
    WatchedProcess process;
    std::unique_ptr<RingReader> ring;
    std::optional<WatchedProcess> launched;  // differs from `process` behind a wrapper script
    int64_t delays_read_ns = 0;

    // The process whose exit is the rank's.
    const WatchedProcess& Deciding() const;
  };

  Rank& Insert(Identity identity);
  void Poll(int32_t number, Rank& rank);
  void NoteCpuDelays(int32_t number, Rank& rank, int64_t now_ns);
  std::vector<const Digest*> Digests() const;
  int64_t CountMishaps() const;
  Job WholeJob() const;
  bool MayRunElsewhere(const Job& job) const;
  const Verdict& SpeedOf(const Job& job);
  Contacts Testify() const;
  std::vector<Chunk> Copies() const;
  void JournalContacts();
  std::vector<Chunk> Snapshot() const;

  Journal journal_;
  Origin origin_;
  Limits limits_;
  bool is_only_node_;
  bool has_unrecorded_rank_ = false;
  bool is_closing_ = false;
  Launchers launcher_ = Launchers::kWatching;
  int32_t world_size_ = 0;
  std::map<int32_t, Rank> ranks_;
  BulletinWriter bulletins_;
  int64_t mishaps_told_ = 0;
  OtherNodes others_;
  int64_t sound_steps_ = 0;
  bool is_troubled_ = false;
  bool has_told_of_trouble_ = false;
  bool copies_are_due_ = false;
  size_t unheard_journalled_ = 0;
  DetectionTimes detection_times_;
  Verdict speed_;
  int64_t speed_is_due_ns_ = 0;
};

}  // namespace stepwatch
