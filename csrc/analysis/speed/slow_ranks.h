// The straggler detector: finds ranks whose own time stays above that of their peers.
//
// A rank is scored against the median of the others in each step. A plain z-score among ranks
// cannot pass 1.5 in a group of four, so the noise is taken from the spread over steps instead.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "analysis/speed/step_table.h"
#include "analysis/statistics.h"

namespace stepwatch {

// A rank's latest slow stretch.
struct SlowStretch {
  Rows rows;
  double slowdown = 0;  // 0.1 is 10% slower than its peers
  double z_score = 0;
};

struct Standing {
  double own_seconds = 0;         // the median; NaN for a rank with no valid step
  std::optional<double> z_score;  // nothing if there is too little to compare
  std::optional<SlowStretch> slow;
};

class Peers {
 public:
  struct Demands {
    double threshold = 0;
    double looks = 1;            // ranks x steps in the job: each is a chance of a false alarm
    size_t reference_steps = 0;  // if the times are relative to a level measured over so many
  };

  // One series of own times for each member, all of one length; 0 where unknown.
  Peers(std::vector<std::span<const float>> own, Demands demands);

  Standing Judge(size_t member);
  // Over rows chosen by someone else; 0 if unknown.
  double Slowdown(size_t member, Rows rows) const;

 private:
  void FindMedians();
  // Close to the logarithm of own time over the others' median; NaN where unknown.
  void Excess(size_t member, Rows rows, std::vector<float>& excess) const;
  double Error(double sigma, size_t steps) const;
  double UsualLevel(Rows rows);
  double Wander(size_t steps);
  std::optional<double> LevelIfSlow(Rows window, bool passes_by_count);
  std::optional<SlowStretch> LatestSlowStretch();

  const std::vector<std::span<const float>> own_;
  const Demands demands_;
  const size_t steps_;
  // Without one member, the median depends only on which side of the pivot that member is.
  std::vector<float> pivots_;
  std::vector<float> for_slow_;
  std::vector<float> for_fast_;
  double usual_own_ = 0;
  Noise noise_;
  double required_z_ = 0;
  std::map<std::pair<size_t, size_t>, double> usual_levels_;
  std::map<size_t, double> wanders_;

  // Of the member being judged.
  std::vector<float> excess_;
  std::vector<float> sums_;
  std::vector<int32_t> leads_;  // steps clearly above its peers, less the others
};

}  // namespace stepwatch
