#include "analysis/statistics.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

namespace stepwatch {
namespace {

TEST(Statistics, QuantilesAgreeWithSortingWhateverTheTies) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<float> values(1 + random() % 200);
    const uint32_t distinct = 1 + random() % 300;
    for (float& value : values) value = static_cast<float>(random() % distinct);
    std::vector<float> sorted = values;
    std::ranges::sort(sorted);
    ASSERT_EQ(Median(values), (sorted[sorted.size() / 2] + sorted[(sorted.size() - 1) / 2]) / 2);
    ASSERT_EQ(Quantile(values, 0), sorted.front());
    ASSERT_EQ(Quantile(values, 0.9), sorted[std::lround(0.9 * (sorted.size() - 1))]);
  }
}

TEST(Statistics, ASampleTakesEveryPlaceOfANodeAlike) {
  std::vector<int> counts(8);
  for (const size_t rank : SampleOf(16384, 256)) ++counts[rank % 8];
  EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(16), testing::Lt(48))));
  EXPECT_THAT(SampleOf(3, 8), testing::ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace stepwatch
