// Keeps device timing out of the way of CUDA graph capture.
#pragma once

#include <c10/core/Stream.h>

namespace stepwatch {

bool IsCapturing(const c10::Stream& stream);

// In the default mode, an event query on any thread breaks a capture on another.
void LetThisThreadQueryDuringCapture(c10::Device device);

}  // namespace stepwatch
