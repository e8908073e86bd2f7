// What collectives take once the wait for late ranks is out. The members finish together, so the
// one with the shortest duration came last, and its duration is the transfer's.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "analysis/speed/step_table.h"

namespace stepwatch {

// A slow transfer, beside what it should take.
struct SlowTransfer {
  Transfer usual;
  Transfer slow;
};

class Transfers {
 public:
  explicit Transfers(const StepTable& table);

  // Those that hold the steps up most come first.
  std::vector<Transfer> Summarise() const;
  // In one step. It is below what the last rank to come spends in collectives only where the
  // ranks take turns at being late.
  double ExposedSeconds(Steps steps) const;
  // The one that holds these steps up most.
  std::optional<Transfer> Heaviest(Steps steps) const;
  std::optional<SlowTransfer> MostSlowed(Steps before, Steps after) const;
  // The one that is furthest behind the same collectives in other groups of the same shape.
  std::optional<SlowTransfer> SlowestAmongItsLike(Steps steps) const;

 private:
  struct Shared {
    Timing least;       // its bytes are summed over the members
    float seconds = 0;  // likewise
    uint32_t holders = 0;
  };
  struct Kind {
    const Group* group = nullptr;
    const TimingLog* log = nullptr;  // of its first member
    int64_t members = 0;
    std::span<Shared> timings;
  };
  using Timings = std::span<const Shared>;

  static void Merge(Kind& kind, const TimingLog& log);
  // All of them, if it ran during those steps and the sample has none from then.
  static Timings Within(const Kind& kind, Steps steps);
  static double Exposed(const Kind& kind, Timings timings);
  static Transfer Summarise(const Kind& kind, Timings timings);
  // For each kind.
  const std::vector<float>& Exposed(Steps steps) const;

  std::vector<Kind> kinds_;
  std::vector<std::vector<Shared>> storage_;
  // The kinds that each rank takes part in, rank after rank.
  std::vector<uint32_t> memberships_;
  std::vector<size_t> membership_ends_;
  bool is_complete_;
  mutable std::map<std::pair<int64_t, int64_t>, std::vector<float>> exposed_;
};

// "all_reduce of 25 MB in group dp"
std::string Describe(const Transfer& transfer);
// "12 ms (bus bandwidth 3.1 GB/s)"
std::string DescribeSpeed(const Transfer& transfer);
std::string DescribeFall(const Transfer& usual, const Transfer& slow);

}  // namespace stepwatch
