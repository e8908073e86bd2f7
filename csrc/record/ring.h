// The memory that a rank shares with its monitor: a ring of events and a list of notes.
//
// It is a memfd, so it has no name to leak or to guess, and the size of /dev/shm does not matter.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <vector>

#include "record/event.h"
#include "record/file.h"
#include "record/notes.h"

namespace stepwatch {

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): `head` has a cache line to itself.
struct RingMemory {
  static constexpr uint64_t kSlots = 1 << 16;
  static constexpr size_t kNoteBytes = 2 << 20;
  static constexpr size_t kLatestBytes = 8 << 10;

  struct Slot {
    std::atomic<uint64_t> stamp;  // index + 1 once `event` is whole
    Event event;
  };

  // A note that replaces the one before. Its halves are written in turn, so that a rank that is
  // killed in one leaves the other whole.
  struct Latest {
    std::atomic<uint64_t> version;
    char halves[2][kLatestBytes];
  };
  enum LatestKind { kCheckpoints, kWorkload, kLatestKinds };

  alignas(64) std::atomic<uint64_t> head;
  alignas(64) Slot slots[kSlots];
  char notes[kNoteBytes];
  Latest latest[kLatestKinds];
  std::atomic<uint64_t> note_bytes;
  std::atomic<int64_t> poller_seen_ns;
};

class RingWriter {
 public:
  RingWriter();
  RingWriter(const RingWriter&) = delete;
  RingWriter& operator=(const RingWriter&) = delete;
  ~RingWriter();

  // Returns the event's id. Wait-free, and safe in a signal handler.
  uint32_t Append(const Event& event) {
    const uint64_t index = memory_->head.fetch_add(1, std::memory_order_relaxed);
    RingMemory::Slot& slot = memory_->slots[index % RingMemory::kSlots];
    slot.stamp.store(0, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_release);
    slot.event = event;
    slot.stamp.store(index + 1, std::memory_order_release);
    return static_cast<uint32_t>(index);
  }

  // False if there is no room left.
  bool Add(const Note& note);
  // Unlike the list of notes, these never fill up, however often a job calls them.
  void Replace(const Checkpoints& checkpoints) { Replace(RingMemory::kCheckpoints, checkpoints); }
  void ReplaceWorkload(const Workload& workload) { Replace(RingMemory::kWorkload, workload); }

  void PollerSeen() { memory_->poller_seen_ns.store(MonotonicNs(), std::memory_order_relaxed); }
  int fd() const { return file_.fd(); }

 private:
  void Replace(RingMemory::LatestKind kind, const Note& note);

  File file_;
  RingMemory* memory_;
  std::mutex notes_mutex_;
};

struct EventRun {
  uint64_t first_index = 0;
  std::vector<Event> events;
  STEPWATCH_FIELDS(first_index, events)
};

class RingReader {
 public:
  struct Drained {
    std::vector<Note> notes;     // they define all that the events refer to
    std::vector<EventRun> runs;  // events between runs were lost
  };

  // Maps `fd` without taking it over. Throws if it is not a ring.
  explicit RingReader(int fd);
  RingReader(const RingReader&) = delete;
  RingReader& operator=(const RingReader&) = delete;
  ~RingReader();

  Drained Drain(bool writer_gone);
  int64_t poller_seen_ns() const { return memory_->poller_seen_ns.load(); }

 private:
  void ReadLatest(int kind, std::vector<Note>& notes);

  const RingMemory* memory_;
  uint64_t latest_versions_[RingMemory::kLatestKinds] = {};
  uint64_t next_event_ = 0;
  uint64_t next_note_byte_ = 0;
  int drains_at_hole_ = 0;
};

}  // namespace stepwatch
