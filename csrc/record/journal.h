// Writes one node's chunks to the run directory from a thread of its own, so that slow or failing
// storage never delays detection.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "record/chunks.h"

namespace stepwatch {

struct JournalLocation {
  std::filesystem::path run;
  std::string launch;  // equal on all nodes of one launch
  std::string node;
};

// The record is a chain of segments. Each begins with a snapshot that stands alone, and only the
// newest two are kept. Used from one thread.
class Journal {
 public:
  explicit Journal(JournalLocation location);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  // False at first, and after a write error.
  bool HasSegment() const;
  bool IsFull(size_t limit_bytes) const { return bytes_since_snapshot_ > limit_bytes; }
  void BeginSegment(const std::vector<Chunk>& snapshot);
  void Append(const Chunk& chunk);

  // Starts writing all that was appended, and waits up to `patience`. True if it is durable.
  bool Flush(std::chrono::nanoseconds patience);
  // Whether a flush is still under way.
  bool IsWriting() const;
  // As Flush, for the last time.
  bool Close(std::chrono::nanoseconds patience);

  // Why the latest write failed; empty if it did not.
  std::string error() const;

 private:
  struct Shared;
  static void WriteUntilStopped(const std::shared_ptr<Shared>& shared,
                                const JournalLocation& location);

  std::shared_ptr<Shared> shared_;  // the thread may outlive us, stuck in a write
  std::string pending_;
  bool pending_begins_segment_ = false;
  size_t bytes_since_snapshot_ = 0;
};

}  // namespace stepwatch
