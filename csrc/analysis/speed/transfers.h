// What collectives take once the wait for late ranks is out. The members finish together, so the
// one with the shortest duration came last, and its duration is the transfer's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analysis/speed/step_table.h"

namespace stepwatch {

class Transfers {
 public:
  explicit Transfers(const StepTable& table);

  // Those that hold the steps up most come first.
  std::vector<Transfer> Summarise() const;
  // In one step. It is below what the last rank to come spends in collectives only where the
  // ranks take turns at being late.
  double ExposedSeconds(Rows rows) const;
  // The one that holds these steps up most, and the one that has slowed most between them.
  std::optional<Transfer> Heaviest(Rows rows) const;
  std::optional<std::pair<Transfer, Transfer>> MostSlowed(Rows before, Rows after) const;

 private:
  struct Shared {
    Timing least;  // `bytes` and `mean_seconds` are sums until all members are in
    float mean_seconds = 0;
    uint32_t holders = 0;
  };
  struct Kind {
    const Group* group = nullptr;
    const TimingLog* log = nullptr;  // of its first member
    std::vector<Shared> timings;
  };

  static void Merge(Kind& kind, const TimingLog& log);
  // Of its timings within the rows; of all of them, if it ran then and the sample has none.
  std::span<const Shared> Within(const Kind& kind, Rows rows) const;
  static double Exposed(const Kind& kind, std::span<const Shared> timings);
  static Transfer Summarise(const Kind& kind, std::span<const Shared> timings);

  const StepTable& table_;
  std::vector<Kind> kinds_;
  bool is_complete_;
};

// "all_reduce of 25 MB in group dp"
std::string Describe(const Transfer& transfer);
// "12 ms (bus bandwidth 3.1 GB/s)"
std::string DescribeSpeed(const Transfer& transfer);
std::string DescribeFall(const Transfer& before, const Transfer& after);

}  // namespace stepwatch
