// What the analysis concludes. docs/findings.md explains each field and kind to users.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analysis/profile.h"
#include "record/notes.h"

namespace stepwatch {

using Ranks = std::vector<int32_t>;

struct Finding {
  std::string id;
  std::string kind;
  bool critical = false;
  Ranks ranks;     // culprits only
  Ranks suspects;  // ranks that missing evidence leaves open
  Ranks busiest;   // ranks that are given more work, which is no fault of theirs
  std::optional<int64_t> step;
  std::optional<double> cost;  // the share of throughput that is lost while it lasts
  std::string cause;
  std::string summary;
  std::optional<Frame> location;
  std::string at;
  std::string waiting;
  std::vector<std::string> evidence;
  std::string advice;
  Stack stack;  // of the first culprit
  std::map<std::string, double> figures;
  std::optional<double> detected_at;
  std::string job_id;              // the scheduler's
  std::vector<std::string> hosts;  // of the culprits, as are the pods
  std::vector<std::string> pods;

  // As opposed to a job that stands still, or whose results are wrong.
  bool is_about_speed() const {
    return kind == "straggler" || kind == "imbalance" || kind == "slowdown" ||
           kind == "comm_bound" || kind == "checkpoint_stall";
  }
};

struct RankScore {
  int32_t rank = 0;
  double own_seconds = 0;            // the median over steps
  std::optional<double> z_score;     // against its peers
  std::optional<double> own_change;  // against its own past: 0.1 is 10% slower
};

struct RoleScores {
  std::string name;
  std::vector<RankScore> ranks;
  std::optional<double> cv;
};

struct Verdict {
  std::vector<Finding> findings;  // root cause first
  std::vector<std::string> notes;
  std::vector<RoleScores> roles;
  std::optional<Profile> profile;  // nothing if too few steps were timed
  std::vector<Transfer> transfers;
  std::optional<TimeBudget> time;
  std::vector<Change> changes;          // against a baseline
  std::optional<Commit> checkpoint;     // the last committed
  std::optional<Teardown::Reason> end;  // why the monitor should end the job
  bool is_troubled = false;             // the job is silent, failing or being stopped
  bool is_nearly_silent = false;
};

}  // namespace stepwatch
