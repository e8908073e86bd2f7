// A record file is a header and a sequence of checksummed chunks; docs/record.md has the layout.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>

#include "record/contacts.h"
#include "record/digest.h"
#include "record/ring.h"

namespace stepwatch {

inline constexpr uint32_t kFormatVersion = 1;

// The settings that the verdict depends on, so that the reader reaches the monitor's verdict.
struct Limits {
  int64_t warn_after_ns = 10 * kSecond;
  int64_t hang_timeout_ns = 0;  // 0: none, here and below
  int64_t startup_timeout_ns = 0;
  double straggler_threshold = 0.04;
  STEPWATCH_FIELDS(warn_after_ns, hang_timeout_ns, startup_timeout_ns, straggler_threshold)
};

struct Announcement {
  std::string finding_id;
  double unix_seconds = 0;
  STEPWATCH_FIELDS(finding_id, unix_seconds)
};

// What the judging node has of a rank elsewhere, whose own record may be lost with its node.
struct Copy {
  Digest digest;
  STEPWATCH_FIELDS(digest)
};

struct Chunk {
  int32_t rank = -1;  // -1 for what is about no one rank
  std::variant<Digest, EventRun, Note, Limits, Announcement, Contacts, Copy> body;
  STEPWATCH_FIELDS(rank, body)
};

std::string FileHeader();
void AppendChunk(const Chunk& chunk, std::string& out);

struct NewerFormat : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Damage {
  size_t corrupt_bytes = 0;
  bool cut_short = false;
};

// Visits each intact chunk of a file. `after_damage` says that chunks before it were unreadable.
// Throws NewerFormat.
Damage ParseChunks(std::string_view file,
                   const std::function<void(Chunk&&, bool after_damage)>& visit);

}  // namespace stepwatch
