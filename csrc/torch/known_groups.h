// Maps a ProcessGroup to the recorder's counters for it.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "recorder/adapter_api.h"

namespace stepwatch {

struct KnownGroup {
  GroupCounters* counters = nullptr;
  // Gloo copies device tensors through the host, and its work runs there.
  bool runs_on_device = false;
};

// No lock or allocation once this thread has seen the group with this type of device.
KnownGroup LookUpGroup(EventSink& sink, c10d::ProcessGroup& group, c10::DeviceType device_type);

}  // namespace stepwatch
