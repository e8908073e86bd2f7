#pragma once

#include <cstdint>

#include "record/codec.h"

namespace stepwatch {

struct Orders {
  int64_t steps = 0;
  STEPWATCH_FIELDS(steps)
};

}  // namespace stepwatch
