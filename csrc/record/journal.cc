#include "record/journal.h"

#include <fcntl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "record/file.h"
#include "record/run_directory.h"

namespace stepwatch {
namespace {

namespace fs = std::filesystem;

// The files of one node. Every method may block.
class SegmentFiles {
 public:
  explicit SegmentFiles(JournalLocation location) : location_(std::move(location)) {}

  void Begin(std::string_view snapshot) {
    if (attempt_.empty()) attempt_ = ClaimAttempt(location_.run, location_.launch, location_.node);
    const fs::path path = SegmentPath(attempt_, location_.node, ++segment_);
    file_ = File(CheckErrno(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666),
                            "create " + path.string()));
    std::error_code ignored;
    try {
      Append(snapshot);
    } catch (const std::system_error&) {
      fs::remove(path, ignored);
      throw;
    }
    SyncDirectory(attempt_);
    kept_.push_back(path);
    for (; kept_.size() > 2; kept_.pop_front()) fs::remove(kept_.front(), ignored);
  }

  void Append(std::string_view bytes) {
    while (!bytes.empty()) {
      bytes.remove_prefix(
          CheckErrno(TEMP_FAILURE_RETRY(write(file_.fd(), bytes.data(), bytes.size())), "write"));
    }
    CheckErrno(fdatasync(file_.fd()), "sync");
  }

  void Close() { CloseAttempt(attempt_); }

 private:
  JournalLocation location_;
  fs::path attempt_;
  int segment_ = 0;
  File file_;
  std::deque<fs::path> kept_;
};

}  // namespace

struct Journal::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  std::string queued;
  bool queued_begins_segment = false;
  bool has_segment = false;  // one is queued, or open with no gap in it
  bool writing = false;
  bool closing = false;
  bool stopped = false;
  std::string error;

  bool idle() const { return queued.empty() && !writing; }
};

Journal::Journal(JournalLocation location) : shared_(std::make_shared<Shared>()) {
  std::thread(WriteUntilStopped, shared_, std::move(location)).detach();
}

Journal::~Journal() {
  const std::lock_guard lock(shared_->mutex);
  shared_->stopped = true;
  shared_->changed.notify_all();
}

bool Journal::HasSegment() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->has_segment || pending_begins_segment_;
}

void Journal::BeginSegment(const std::vector<Chunk>& snapshot) {
  pending_ = FileHeader();
  for (const Chunk& chunk : snapshot) AppendChunk(chunk, pending_);
  pending_begins_segment_ = true;
  bytes_since_snapshot_ = 0;
}

void Journal::Append(const Chunk& chunk) {
  const size_t before = pending_.size();
  AppendChunk(chunk, pending_);
  bytes_since_snapshot_ += pending_.size() - before;
}

bool Journal::Flush(std::chrono::nanoseconds patience) {
  std::unique_lock lock(shared_->mutex);
  if (std::exchange(pending_begins_segment_, false)) {
    // A snapshot supersedes what slow storage has not taken yet, which bounds the queue.
    shared_->queued.clear();
    shared_->queued_begins_segment = shared_->has_segment = true;
  }
  if (shared_->has_segment) shared_->queued += pending_;
  pending_.clear();
  shared_->changed.notify_all();
  return shared_->changed.wait_for(lock, patience, [this] { return shared_->idle(); }) &&
         shared_->has_segment;
}

bool Journal::IsWriting() const {
  const std::lock_guard lock(shared_->mutex);
  return !shared_->idle();
}

bool Journal::Close(std::chrono::nanoseconds patience) {
  {
    const std::lock_guard lock(shared_->mutex);
    shared_->closing = true;
  }
  return Flush(patience);
}

std::string Journal::error() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->error;
}

void Journal::WriteUntilStopped(const std::shared_ptr<Shared>& shared,
                                const JournalLocation& location) {
  SegmentFiles files(location);
  std::unique_lock lock(shared->mutex);
  while (true) {
    shared->changed.wait(lock, [&] { return shared->stopped || !shared->queued.empty(); });
    if (shared->stopped) return;
    const std::string bytes = std::exchange(shared->queued, {});
    const bool begins_segment = std::exchange(shared->queued_begins_segment, false);
    const bool closing = shared->closing;
    shared->writing = true;
    lock.unlock();

    std::string error;
    try {
      begins_segment ? files.Begin(bytes) : files.Append(bytes);
      if (closing) files.Close();
    } catch (const std::system_error& failure) {
      error = failure.code().message();
    }

    lock.lock();
    shared->writing = false;
    shared->error = error;
    if (!error.empty() && !shared->queued_begins_segment) {
      shared->has_segment = false;
      shared->queued.clear();
    }
    shared->changed.notify_all();
  }
}

}  // namespace stepwatch
