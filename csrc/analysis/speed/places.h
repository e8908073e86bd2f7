// Where in the script a rank's own time goes.
#pragma once

#include "analysis/finding.h"
#include "record/digest.h"

namespace stepwatch {

enum class Period { kRecent, kWholeRun };

PlaceTimes PlacesOf(const Digest& rank, Period period);

// If one place holds most of what `now` takes beyond `usual`, sets the finding's place to it.
void LocateExcess(Finding& finding, const Digest& rank, const PlaceTimes& now,
                  const PlaceTimes& usual);
// Sets the finding's place to where the rank spends most time in a phase of this name.
void LocatePhase(Finding& finding, const Digest& rank, std::string_view name);

}  // namespace stepwatch
