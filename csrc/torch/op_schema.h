// Reads a c10d operation's arguments by name, so that one kernel serves every operation of every
// version of torch, though their C++ signatures change.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>

#include "record/event.h"

namespace stepwatch {

class OpSchema {
 public:
  struct Call {
    Event event;
    c10::Device device = c10::kCPU;
  };

  // Nothing unless the operation takes a process group.
  static std::optional<OpSchema> Of(const c10::FunctionSchema& schema);

  size_t argument_count() const { return argument_count_; }
  size_t group_index() const { return group_; }
  bool returns_work() const { return returns_work_; }

  Call Read(const c10::IValue* arguments) const;

 private:
  Op op_{};
  size_t argument_count_ = 0;
  size_t group_ = 0;
  size_t sized_ = 0;  // the tensors whose total size is the same on all members
  std::optional<int> peer_;
  std::optional<int> tag_;
  std::optional<int> async_;
  bool returns_work_ = false;
};

}  // namespace stepwatch
