#include "analysis/words.h"

#include <gmock/gmock.h>

namespace stepwatch {
namespace {

TEST(UserFrame, IsTheUsersOwnCodeOrElseALibrarys) {
  const Digest rank{.identity = {.framework_paths = {"/env/site-packages/torch/"}}};
  Stack stack = {{"/usr/lib/python3.13/pathlib.py", "read", 7},
                 {"__init__", "__init__", 0},
                 {"/tmp/torchinductor_me/ab/cab.py", "call", 40},
                 {"<eval_with_key>.3", "forward", 5},
                 {"/env/site-packages/torch/nn/module.py", "_call", 1},
                 {"/env/site-packages/trainer/loop.py", "fit", 2},
                 {"/job/train.py", "main", 3}};
  EXPECT_EQ(Place(UserFrame(rank, stack).value_or(Frame{})), "train.py:3 in main");
  stack.pop_back();
  EXPECT_EQ(Place(UserFrame(rank, stack).value_or(Frame{})), "loop.py:2 in fit");
}

TEST(RankList, FoldsRunsAndStaysShort) {
  EXPECT_EQ(RankList({7, 0, 1, 2, 3, 6}), "ranks 0-3, 6-7");
  EXPECT_EQ(RankList({0, 2, 4, 6, 8, 10, 12, 14, 16, 18}),
            "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
}

}  // namespace
}  // namespace stepwatch
