// Each part of the extension module `stepwatch._core`.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "analysis/finding.h"
#include "record/notes.h"
#include "watch/report.h"

namespace stepwatch {

namespace py = pybind11;

void BindRecorder(py::module_& module);
void BindMonitor(py::module_& module);
void BindReader(py::module_& module);
void BindCheckpoints(py::module_& module);

// File names and messages need not be valid UTF-8, in either direction.
py::str ToText(const std::string& bytes);
std::string ToBytes(py::handle text);

// A stack is a sequence of (file, function, line).
Stack ToStack(py::handle frames);
py::dict ToDict(const Finding& finding);
py::dict FiguresOf(const Report& report);

template <class Items, class Convert>
py::list ToList(const Items& items, Convert convert) {
  py::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

}  // namespace stepwatch
