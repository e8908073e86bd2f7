// The mean over steps of what a script says that they do, since that may differ with each batch.
#pragma once

#include <cstdint>

#include "record/notes.h"

namespace stepwatch {

class MeanWorkload {
 public:
  // Zeros change nothing.
  void Set(const Workload& given) {
    if (given.tokens > 0) tokens_.Set(given.tokens);
    if (given.flops > 0) flops_.Set(given.flops);
    if (given.peak_flops > 0) peak_flops_ = given.peak_flops;
  }
  void EndStep() {
    tokens_.EndStep();
    flops_.EndStep();
  }
  Workload mean() const { return {tokens_.mean, flops_.mean, peak_flops_}; }

 private:
  struct Mean {
    void Set(double value) {
      current = value;
      if (steps == 0) mean = value;
    }
    void EndStep() {
      if (current > 0) mean += (current - mean) / static_cast<double>(++steps);
    }

    double current = 0;
    double mean = 0;
    int64_t steps = 0;
  };

  Mean tokens_;
  Mean flops_;
  double peak_flops_ = 0;
};

}  // namespace stepwatch
