#include "watch/replay.h"

#include "absl/strings/str_cat.h"
#include "analysis/digester.h"
#include "analysis/verdict.h"
#include "record/chunks.h"
#include "record/file.h"
#include "watch/skimming.h"

namespace stepwatch {
namespace {

class Replay {
 public:
  void ReadNode(const NodeFiles& segments, Depth depth) {
    std::vector<Chunk> closing;
    if (depth == Depth::kOutcome && !segments.empty()) {
      closing = ReadClosingSnapshot(segments.back().path);
    }
    if (closing.empty()) {
      for (const RecordFile& segment : segments) ReadSegment(segment);
    }
    for (Chunk& chunk : closing) Apply(std::move(chunk));
    for (auto& [rank, digester] : digesters_) digests[rank] = digester.Take();
    digesters_.clear();
  }

  // Where a rank's own record is missing or stops sooner. Returns whether any was needed.
  bool FallBackOnCopies() {
    bool has_copies = false;
    for (auto& [rank, copy] : copies_) {
      const auto own = digests.find(rank);
      if (own == digests.end() ||
          (!own->second.exit && (copy.exit || own->second.tick.now_ns < copy.tick.now_ns))) {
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
  void ReadSegment(const RecordFile& file) {
    const std::string& name = file.name;
    try {
      const std::string bytes = ReadFile(file.path, kLargestFileBytes);
      const Damage damage = ParseChunks(bytes, [this](Chunk&& chunk, bool after_damage) {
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
      if (told->voids_copies && told->is_judge) copies_.clear();
    } else if (auto* copy = std::get_if<Copy>(&chunk.body)) {
      if (IsOf(chunk.rank, copy->digest)) copies_[chunk.rank] = std::move(copy->digest);
    }
  }

  std::map<int32_t, Digester> digesters_;
  std::map<int32_t, Digest> copies_;
};

}  // namespace

Report ReadReport(const std::vector<NodeFiles>& nodes, Depth depth) {
  Replay replay;
  for (const NodeFiles& segments : nodes) replay.ReadNode(segments, depth);
  if (replay.digests.empty()) {
    throw UnreadableRecord(replay.problems.empty() ? "there is no .swr file with a rank in it."
                                                   : replay.problems.front());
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

}  // namespace stepwatch
