// In C, because CPython's internal headers are not valid C++.
#define Py_BUILD_CORE 1
#include "recorder/python_frames.h"

#include <Python.h>

#if PY_VERSION_HEX >= 0x030F0000
#error "stepwatch does not know this Python's frame layout; use Python 3.10 to 3.14"
#elif PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

enum { kMaxDepth = 128 };

#if PY_VERSION_HEX >= 0x030B0000
typedef _PyInterpreterFrame Frame;
static Frame* caller(Frame* frame) { return frame->previous; }
static int byte_offset(Frame* frame) {
  return _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
}
#else
typedef PyFrameObject Frame;
static Frame* caller(Frame* frame) { return frame->f_back; }
static int byte_offset(Frame* frame) { return frame->f_lasti * (int)sizeof(_Py_CODEUNIT); }
#endif

static Frame* innermost(void) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == NULL) return NULL;
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#elif PY_VERSION_HEX >= 0x030B0000
  return thread->cframe->current_frame;
#else
  return thread->frame;
#endif
}

// Null for the shim frames that mark an entry from C.
static PyCodeObject* code_of(Frame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return frame->owner >= FRAME_OWNED_BY_INTERPRETER ? NULL : _PyFrame_GetCode(frame);
#elif PY_VERSION_HEX >= 0x030D0000
  return frame->owner == FRAME_OWNED_BY_CSTACK ? NULL : _PyFrame_GetCode(frame);
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->owner == FRAME_OWNED_BY_CSTACK ? NULL : frame->f_code;
#else
  return frame->f_code;
#endif
}

static StepwatchText text_of(PyObject* text) {
  return (StepwatchText){PyUnicode_DATA(text), (size_t)PyUnicode_GET_LENGTH(text),
                         (int)PyUnicode_KIND(text)};
}

uint64_t stepwatch_hash_frames(void) {
  uint64_t hash = 0;
  int depth = 0;
  for (Frame* frame = innermost(); frame != NULL && depth < kMaxDepth; frame = caller(frame)) {
    const PyCodeObject* code = code_of(frame);
    if (code == NULL) continue;
    // The file and first line tell apart two code objects that had the same address in turn.
    const uint64_t place = (uintptr_t)code + ((uintptr_t)code->co_filename << 7) +
                           ((uint64_t)byte_offset(frame) << 44) + (uint64_t)code->co_firstlineno;
    hash = ((hash << 23 | hash >> 41) ^ place) * 0x9e3779b97f4a7c15;
    ++depth;
  }
  return hash;
}

void stepwatch_visit_frames(StepwatchFrameVisitor visit, void* context) {
  int depth = 0;
  for (Frame* frame = innermost(); frame != NULL && depth < kMaxDepth; frame = caller(frame)) {
    PyCodeObject* code = code_of(frame);
    if (code == NULL) continue;
    const int line = PyCode_Addr2Line(code, byte_offset(frame));
    // From 3.13, a specialised constructor call gains a frame with no line.
    if (line < 0) continue;
    if (!visit(context, text_of(code->co_filename), text_of(code->co_name), line)) return;
    ++depth;
  }
}
