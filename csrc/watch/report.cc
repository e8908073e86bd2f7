#include "watch/report.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "analysis/digester.h"
#include "analysis/speed/baseline.h"
#include "analysis/verdict.h"
#include "record/chunks.h"
#include "record/file.h"
#include "record/run_directory.h"

namespace stepwatch {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kLargestFileBytes = 1 << 30;

std::string ReadFile(const fs::path& path) {
  const uintmax_t size = fs::file_size(path);  // throws for anything but a regular file
  if (size > kLargestFileBytes) throw std::system_error(EFBIG, std::generic_category());
  const File file(CheckErrno(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"));
  std::string bytes(size, '\0');
  size_t done = 0;
  while (const ssize_t count =
             CheckErrno(read(file.fd(), bytes.data() + done, size - done), "read")) {
    done += count;
  }
  bytes.resize(done);
  return bytes;
}

bool IsOf(int32_t rank, const Digest& digest) {
  return digest.identity.rank == rank && digest.identity.is_possible();
}

class Replay {
 public:
  void ReadNode(const std::vector<fs::path>& segments) {
    for (const fs::path& segment : segments) ReadSegment(segment);
    for (auto& [rank, digester] : digesters_) digests[rank] = digester.Take();
    digesters_.clear();
  }

  // Where a rank's own record is missing or stops sooner. Returns whether any was needed.
  bool FallBackOnCopies() {
    bool has_copies = false;
    for (auto& [rank, copy] : copies_) {
      const auto own = digests.find(rank);
      if (own == digests.end() ||
          (!own->second.exit && own->second.tick.now_ns < copy.tick.now_ns)) {
        digests[rank] = std::move(copy);
        has_copies = true;
      }
    }
    return has_copies;
  }

  std::map<int32_t, Digest> digests;
  std::map<std::string, Contacts> contacts;
  Limits limits;
  DetectionTimes detection_times;
  std::vector<std::string> problems;

 private:
  void ReadSegment(const fs::path& path) {
    const std::string name = path.filename();
    try {
      const Damage damage = ParseChunks(ReadFile(path), [this](Chunk&& chunk, bool after_damage) {
        for (auto entry = digesters_.begin(); after_damage && entry != digesters_.end(); ++entry) {
          entry->second.Doubt();
        }
        Apply(std::move(chunk));
      });
      if (damage.corrupt_bytes > 0) {
        problems.push_back(
            absl::StrCat(name, " is corrupt: ", damage.corrupt_bytes,
                         " bytes were skipped. Copy it again if there is another copy."));
      } else if (damage.cut_short) {
        problems.push_back(name + " is truncated: it ends in the middle of a write.");
      }
    } catch (const NewerFormat& error) {
      problems.push_back(absl::StrCat(name, " ", error.what(), "."));
    } catch (const std::system_error& error) {
      problems.push_back(absl::StrCat(name, " cannot be read: ", error.code().message(), "."));
    }
  }

  void Apply(Chunk&& chunk) {
    const auto digester = digesters_.find(chunk.rank);
    const bool known = digester != digesters_.end();
    if (auto* snapshot = std::get_if<Digest>(&chunk.body)) {
      if (!IsOf(chunk.rank, *snapshot)) return;
      known ? digester->second.Restore(std::move(*snapshot))
            : void(digesters_.emplace(chunk.rank, std::move(*snapshot)));
    } else if (const auto* run = std::get_if<EventRun>(&chunk.body); run != nullptr && known) {
      digester->second.Apply(*run);
    } else if (const auto* note = std::get_if<Note>(&chunk.body); note != nullptr && known) {
      digester->second.Apply(*note);
    } else if (const auto* written = std::get_if<Limits>(&chunk.body)) {
      limits = *written;
    } else if (const auto* announced = std::get_if<Announcement>(&chunk.body)) {
      detection_times.emplace(announced->finding_id, announced->unix_seconds);
    } else if (const auto* told = std::get_if<Contacts>(&chunk.body)) {
      contacts[told->witness] = *told;
    } else if (auto* copy = std::get_if<Copy>(&chunk.body)) {
      if (IsOf(chunk.rank, copy->digest)) copies_[chunk.rank] = std::move(copy->digest);
    }
  }

  std::map<int32_t, Digester> digesters_;
  std::map<int32_t, Digest> copies_;
};

Job JobOf(const Report& report) {
  std::vector<const Digest*> digests;
  for (const Digest& digest : report.digests) digests.push_back(&digest);
  Job job = stepwatch::JobOf(digests, report.limits);
  job.has_copies = report.has_copies;
  job.contacts = report.contacts;
  return job;
}

Report ReadAttempt(const fs::path& folder) {
  Replay replay;
  for (const auto& [node, segments] : ListSegments(folder)) replay.ReadNode(segments);
  if (replay.digests.empty()) {
    throw UnreadableRecord(
        replay.problems.empty()
            ? absl::StrCat(folder.string(),
                           " holds no record (no .swr file with a rank in it). Pass "
                           "the folder that was given as --dir or STEPWATCH_DIR.")
            : absl::StrCat("nothing in ", folder.string(),
                           " is usable: ", replay.problems.front()));
  }
  Report report{.limits = replay.limits, .has_copies = replay.FallBackOnCopies()};
  for (const auto& [node, contacts] : replay.contacts) report.contacts.push_back(contacts);
  for (auto& [rank, digest] : replay.digests) report.digests.push_back(std::move(digest));
  const Job job = JobOf(report);
  report.world_size = job.size();
  report.verdict = Judge(job, Scope::kWholeRun);
  StampDetectionTimes(report.verdict, replay.detection_times);
  std::vector<std::string>& notes = report.verdict.notes;
  notes.insert(notes.begin(), replay.problems.begin(), replay.problems.end());
  return report;
}

}  // namespace

Report ReadReport(const fs::path& path, std::optional<int> attempt) try {
  const std::map<int, fs::path> attempts = ListAttempts(path);
  if (attempts.empty() && !attempt) return ReadAttempt(path);
  const auto chosen = attempt ? attempts.find(*attempt) : std::prev(attempts.end());
  if (chosen == attempts.end()) {
    throw UnreadableRecord(absl::StrCat(path.string(), " has no attempt ", *attempt, "; it holds ",
                                        attempts.size(), "."));
  }
  Report report = ReadAttempt(chosen->second);
  report.attempt = chosen->first;
  if (attempts.size() > 1) {
    report.verdict.notes.push_back(absl::StrCat("This is attempt ", report.attempt, " of ",
                                                attempts.rbegin()->first,
                                                "; --attempt shows another."));
  }
  return report;
} catch (const fs::filesystem_error& error) {
  throw UnreadableRecord(
      absl::StrCat("cannot read ", path.string(), ": ", error.code().message(),
                   ". Pass the folder that was given as --dir or STEPWATCH_DIR."));
}

void CompareWithBaseline(Report& report, const Report& baseline) {
  CompareWithBaseline(JobOf(report), baseline.verdict, baseline.world_size, report.verdict);
}

Job JobOf(const std::vector<const Digest*>& digests, const Limits& limits) {
  Job job{.limits = limits};
  for (const Digest* digest : digests) {
    job.by_rank.resize(std::max(job.size(), digest->identity.world_size));
    job.by_rank[digest->identity.rank] = digest;
  }
  return job;
}

void StampDetectionTimes(Verdict& verdict, const DetectionTimes& times) {
  for (Finding& finding : verdict.findings) {
    if (const auto time = times.find(finding.id); time != times.end()) {
      finding.detected_at = time->second;
    }
  }
}

}  // namespace stepwatch
