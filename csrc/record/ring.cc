#include "record/ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <stdexcept>

namespace stepwatch {
namespace {

// Call sites may not use this much, so that groups and the last exception always fit.
constexpr size_t kReservedNoteBytes = RingMemory::kNoteBytes / 2;
// A thread that was stopped between claiming a slot and filling it must not hide later events.
constexpr int kPatienceAtHole = 20;

RingMemory* Map(int fd, int protection) {
  void* address = mmap(nullptr, sizeof(RingMemory), protection, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) CheckErrno(-1, "map the event ring");
  return static_cast<RingMemory*>(address);
}

}  // namespace

RingWriter::RingWriter()
    : file_(CheckErrno(memfd_create("stepwatch-ring", MFD_CLOEXEC), "create the event ring")) {
  // Allocated now, so that a lack of memory is an error here and not a SIGBUS in training.
  errno = posix_fallocate(file_.fd(), 0, sizeof(RingMemory));
  if (errno != 0) CheckErrno(-1, "allocate the event ring");
  memory_ = Map(file_.fd(), PROT_READ | PROT_WRITE);
  // Touching every page keeps page faults off the hot path.
  for (RingMemory::Slot& slot : memory_->slots) slot.stamp.store(0, std::memory_order_relaxed);
}

RingWriter::~RingWriter() { munmap(memory_, sizeof(RingMemory)); }

bool RingWriter::Add(const Note& note) {
  std::string bytes;
  Encoder(bytes).Put(note);
  const bool optional = std::holds_alternative<Site>(note) || std::holds_alternative<Label>(note);
  const size_t limit = RingMemory::kNoteBytes - (optional ? kReservedNoteBytes : 0);
  const std::lock_guard lock(notes_mutex_);
  const uint64_t used = memory_->note_bytes.load(std::memory_order_relaxed);
  if (used + bytes.size() > limit) return false;
  std::ranges::copy(bytes, memory_->notes + used);
  memory_->note_bytes.store(used + bytes.size(), std::memory_order_release);
  return true;
}

void RingWriter::Replace(RingMemory::LatestKind kind, const Note& note) {
  std::string bytes;
  Encoder(bytes).Put(note);
  if (bytes.size() > RingMemory::kLatestBytes) return;  // no valid path is that long
  const std::lock_guard lock(notes_mutex_);
  RingMemory::Latest& latest = memory_->latest[kind];
  const uint64_t version = latest.version.load(std::memory_order_relaxed) + 1;
  std::atomic_thread_fence(std::memory_order_release);
  std::ranges::copy(bytes, latest.halves[version % 2]);
  latest.version.store(version, std::memory_order_release);
}

RingReader::RingReader(int fd) {
  struct stat status{};
  CheckErrno(fstat(fd, &status), "inspect the event ring");
  if (status.st_size != sizeof(RingMemory)) {
    throw std::runtime_error("the rank and the monitor run different versions of stepwatch");
  }
  memory_ = Map(fd, PROT_READ);
}

RingReader::~RingReader() { munmap(const_cast<RingMemory*>(memory_), sizeof(RingMemory)); }

RingReader::Drained RingReader::Drain(bool writer_gone) {
  Drained drained;
  const uint64_t head = memory_->head.load(std::memory_order_acquire);
  if (head > next_event_ + RingMemory::kSlots) next_event_ = head - RingMemory::kSlots;
  bool continues_run = false;
  for (; next_event_ < head; ++next_event_) {
    const RingMemory::Slot& slot = memory_->slots[next_event_ % RingMemory::kSlots];
    const uint64_t stamp = slot.stamp.load(std::memory_order_acquire);
    const Event event = slot.event;
    std::atomic_thread_fence(std::memory_order_acquire);
    const bool whole = stamp == next_event_ + 1 && slot.stamp.load() == stamp;
    if (!whole) {
      const bool overwritten = memory_->head.load() > next_event_ + RingMemory::kSlots;
      if (!overwritten && !writer_gone && ++drains_at_hole_ < kPatienceAtHole) break;
    } else {
      if (!continues_run) drained.runs.push_back({.first_index = next_event_, .events = {}});
      drained.runs.back().events.push_back(event);
    }
    continues_run = whole;
    drains_at_hole_ = 0;
  }

  // Read after the events, so that they include every note that those events refer to.
  const uint64_t end = std::min<uint64_t>(memory_->note_bytes.load(std::memory_order_acquire),
                                          RingMemory::kNoteBytes);
  try {
    if (end > next_note_byte_) {
      Decoder decoder({memory_->notes + next_note_byte_, end - next_note_byte_});
      next_note_byte_ = end;
      while (!decoder.done()) drained.notes.push_back(decoder.Read<Note>());
    }
    for (int kind = 0; kind < RingMemory::kLatestKinds; ++kind) ReadLatest(kind, drained.notes);
  } catch (const MalformedBytes&) {  // NOLINT(bugprone-empty-catch)
    // A crashing rank can scribble on its own memory; its events still count.
  }
  return drained;
}

void RingReader::ReadLatest(int kind, std::vector<Note>& notes) {
  const RingMemory::Latest& latest = memory_->latest[kind];
  const uint64_t version = latest.version.load(std::memory_order_acquire);
  if (version == latest_versions_[kind]) return;
  const std::string bytes(latest.halves[version % 2], RingMemory::kLatestBytes);
  std::atomic_thread_fence(std::memory_order_acquire);
  if (latest.version.load() != version) return;  // it may be torn; the next drain retries
  latest_versions_[kind] = version;
  notes.push_back(Decoder(bytes).Read<Note>());
}

}  // namespace stepwatch
