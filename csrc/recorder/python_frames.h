// Reads the calling thread's Python frames without the GIL. They cannot change meanwhile, since
// only this thread runs them. Taking the GIL could wait 5 ms, or deadlock under DDP's mutex.
#pragma once

// NOLINTBEGIN(modernize-*): shared with C
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  const void* characters;
  size_t length;
  int width;  // bytes for each code point
} StepwatchText;

// Returns whether to go on to the caller's frame.
typedef int (*StepwatchFrameVisitor)(void* context, StepwatchText file, StepwatchText function,
                                     int line);

// Identifies the instructions that the frames are at; 0 if there are none.
uint64_t stepwatch_hash_frames(void);
void stepwatch_visit_frames(StepwatchFrameVisitor visit, void* context);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)
