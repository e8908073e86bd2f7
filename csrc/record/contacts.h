// Which other nodes a monitor has stopped hearing from. Part of the record format.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "record/codec.h"
#include "record/notes.h"

namespace stepwatch {

struct NodeName {
  std::string node;  // as in Origin
  std::string host;
  std::string pod;
  Members ranks;
  STEPWATCH_FIELDS(node, host, pod, ranks)
};

struct Absence {
  NodeName name;
  int64_t last_heard_ns = 0;  // on the witness's clock
  int64_t unheard_ns = 0;
  bool refused = false;  // its host still answers, and its monitor is gone
  bool went_on = false;  // the witness's ranks have taken steps since
  STEPWATCH_FIELDS(name, last_heard_ns, unheard_ns, refused, went_on)
};

// Each replaces the witness's one before. The judge hears all nodes, and the others only the judge.
struct Contacts {
  std::string witness;  // a node
  bool is_judge = false;
  int32_t heard = 0;  // how many nodes are not absent
  std::vector<Absence> absent;
  bool voids_copies = false;  // those that its record has held so far are out of date
  STEPWATCH_FIELDS(witness, is_judge, heard, absent, voids_copies)
};

}  // namespace stepwatch
