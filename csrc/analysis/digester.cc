#include "analysis/digester.h"

#include <algorithm>
#include <bit>
#include <csignal>

namespace stepwatch {
namespace {

constexpr size_t kRecentSteps = 1024;  // kept whole; up to twice as many older ones, thinned
constexpr size_t kDeparturesKept = 32;
constexpr size_t kPartnersKept = 64;
constexpr size_t kPhasesKept = 64;
constexpr size_t kOpenOperationsKept = 4096;
constexpr uint32_t kLargestId = 1 << 18;

template <class... Visitors>
struct Overloaded : Visitors... {
  using Visitors::operator()...;
};
template <class... Visitors>
Overloaded(Visitors...) -> Overloaded<Visitors...>;

template <class T>
T* Slot(std::vector<T>& table, uint32_t id) {
  if (id > table.size() && id <= kLargestId) table.resize(id);
  return ById(table, id);
}

// Drops the oldest closed operations. Open ones go only when there are too many to be real.
void Trim(GroupState& group, size_t group_count) {
  const size_t kept = std::clamp<size_t>(4096 / group_count, 2, 32);
  std::vector<Operation>& operations = group.operations;
  if (operations.size() < 2 * kept || operations.size() % kept != 0) return;
  const auto recent = operations.end() - static_cast<ptrdiff_t>(kept);
  const bool flooded = operations.size() > kOpenOperationsKept;
  const auto is_old = [&](const Operation& operation) {
    if (operation.state == OpState::kFailed) return flooded;
    // A message that nobody waits for stays open for ever.
    return !operation.open() || (flooded && operation.wait != WaitState::kWaiting &&
                                 (operation.flags & kFinishIsBound) != 0);
  };
  operations.erase(std::remove_if(operations.begin(), recent, is_old), recent);
  // The oldest show where the device is, so a host that runs far ahead loses the newer ones.
  if (operations.size() > kOpenOperationsKept) {
    operations.erase(operations.begin() + kOpenOperationsKept / 2,
                     operations.end() - static_cast<ptrdiff_t>(kept));
    group.has_unseen_work = true;
  }
}

// Sampling by hash keeps the same steps on all ranks, and cannot fall in with periodic work.
void Thin(Digest& digest) {
  std::vector<StepSummary>& summaries = digest.summaries;
  if (summaries.size() < 3 * kRecentSteps) return;
  const auto dropped = [&](const StepSummary& summary) {
    return std::countr_zero(Mix(summary.ordinal)) < static_cast<int>(digest.thinning);
  };
  for (; digest.thinning <= 64; ++digest.thinning) {
    const auto recent = summaries.end() - kRecentSteps;
    summaries.erase(std::remove_if(summaries.begin(), recent, dropped), recent);
    if (summaries.size() <= 2 * kRecentSteps) return;
  }
}

}  // namespace

Digester::Digester(Digest snapshot) : digest_(std::move(snapshot)) {
  if (digest_.next_event > 0) habits_.SkipStep();
}

void Digester::Restore(Digest snapshot) {
  if (snapshot.next_event == digest_.next_event) {
    digest_ = std::move(snapshot);
  } else {
    *this = Digester(std::move(snapshot));
  }
}

void Digester::Apply(const Note& note) {
  std::visit(Overloaded{
                 [&](const Site& site) {
                   if (Site* slot = Slot(digest_.sites, site.id)) *slot = site;
                 },
                 [&](const Label& label) {
                   if (Label* slot = Slot(digest_.labels, label.id)) *slot = label;
                 },
                 [&](const Group& group) { Define(group); },
                 [&](const Role& role) { digest_.role = role.name; },
                 [&](const DeviceInUse& device) { digest_.device = device.name; },
                 [&](const Raised& raised) {
                   if (!digest_.raised)
                     (raised.uncaught ? digest_.raised : digest_.unwinding) = raised;
                 },
                 [&](const Tick& tick) {
                   SkipTo(tick.events);
                   digest_.tick = tick;
                 },
                 [&](const Exit& exit) {
                   digest_.exit = exit;
                   if (!digest_.raised && exit.code != 0) digest_.raised = digest_.unwinding;
                 },
                 [&](const Teardown& teardown) { TearDown(teardown); },
                 [&](const Sample& sample) { digest_.sample = sample; },
                 [&](const Crash& crash) { digest_.crash = crash; },
             },
             note);
}

void Digester::Apply(const EventRun& run) {
  SkipTo(run.first_index);
  uint64_t index = run.first_index;
  for (const Event& event : run.events) {
    if (index == digest_.next_event) Apply(event, static_cast<uint32_t>(digest_.next_event++));
    ++index;
  }
}

void Digester::TearDown(const Teardown& teardown) {
  using enum Teardown::Reason;
  if (!digest_.teardown) {
    digest_.teardown = teardown;
    if (!digest_.raised && teardown.reason != kLauncherSignalled)
      digest_.raised = digest_.unwinding;
  } else if (teardown.reason == kLauncherSignalled && digest_.teardown->reason == kOtherSignal) {
    digest_.teardown->reason = kLauncherSignalled;  // so the signal was meant for the whole job
  }
}

void Digester::Define(const Group& group) {
  if (GroupState* state = Slot(digest_.groups, group.id)) state->group = group;
}

// After a gap, whatever was open may have ended unseen.
void Digester::SkipTo(uint64_t index) {
  if (index <= digest_.next_event) return;
  digest_.lost_events += index - digest_.next_event;
  digest_.next_event = index;
  for (GroupState& group : digest_.groups) {
    group.missed_events = true;
    for (Operation& operation : group.operations) {
      if (operation.open()) operation.state = OpState::kUnknown;
    }
  }
  digest_.phases.clear();
  digest_.steps_ahead = 0;
  habits_.SkipStep();
  timer_ = {};
}

void Digester::Apply(const Event& event, uint32_t id) {
  const bool stopping = digest_.teardown && event.time_ns > digest_.teardown->time_ns;
  if (event.site != 0 && !stopping) digest_.last_site = event.site;
  switch (event.kind) {
    case EventKind::kStepBegan:
      break;
    case EventKind::kStepEnded:
      EndStep(event, id);
      break;
    case EventKind::kStepReached:
      CloseStep(event.seq, event.value);
      Progress(event.time_ns);
      break;
    case EventKind::kStepRenumbered:
      digest_.step_number = event.value;
      break;
    case EventKind::kPhaseBegan:
      if (stopping || digest_.phases.size() >= kPhasesKept) break;
      digest_.phases.push_back({.began_ns = event.time_ns,
                                .timeout_ns = event.value,
                                .label = event.group,
                                .site = event.site,
                                .kind = static_cast<PhaseKind>(event.tag)});
      if (digest_.phases.back().kind != PhaseKind::kData) Progress(event.time_ns);
      break;
    case EventKind::kPhaseEnded:
      if (!stopping) EndPhase(event);
      break;
    case EventKind::kGcPause:
      timer_.GcPause({event.time_ns - event.value, event.time_ns});
      break;
    case EventKind::kEnqueued:
      digest_.operations += event.op != Op::kJoin;
      if (!stopping) Enqueue(event, id);
      break;
    case EventKind::kGraphReplayed:
      Progress(event.time_ns);
      break;
    case EventKind::kLeft:
      if (!stopping && digest_.left_ns == 0) digest_.left_ns = event.time_ns;
      break;
    case EventKind::kSignal:
      if (!stopping) Signal(event);
      break;
    default:
      if (!stopping) FollowUp(event);
  }
}

void Digester::Enqueue(const Event& event, uint32_t id) {
  GroupState* group = ById(digest_.groups, event.group);
  if (group == nullptr) return;
  Progress(event.time_ns);
  digest_.left_ns = 0;
  if (digest_.unwinding && digest_.unwinding->time_ns < event.time_ns) digest_.unwinding.reset();
  digest_.generation = std::max(digest_.generation, group->group.generation);
  group->missed_events = false;
  group->has_unseen_work |= (event.flags & (kCaptured | kUntracked)) != 0;
  if ((event.flags & kCaptured) != 0) return;

  const bool on_host = (event.flags & kOnDevice) == 0;
  const Operation operation{
      .step = digest_.step_number,
      .bytes = event.value,
      .enqueued_ns = event.time_ns,
      .reached_ns = on_host ? event.time_ns : 0,
      .id = id,
      .seq = event.seq,
      .site = event.site,
      .peer = event.peer == kNoPeer ? kNoPeer : group->group.members.At(event.peer),
      .tag = event.tag,
      .op = event.op,
      .dtype = event.dtype,
      .flags = event.flags,
      .state = on_host ? OpState::kReached : OpState::kEnqueued};
  Trim(*group, digest_.groups.size());
  group->operations.push_back(operation);

  std::vector<int32_t>& partners = digest_.partners;
  if (!IsPointToPoint(event.op)) {
    group->next_seq = event.seq + 1;
  } else if (partners.size() < kPartnersKept && std::ranges::count(partners, operation.peer) == 0) {
    partners.push_back(operation.peer);
  }
  if (event.op == Op::kJoin) return;
  Depart(habits_.Observe(
      {.group = event.group, .site = event.site, .peer = operation.peer, .op = event.op}));
  timer_.Enqueued(event.op, group->group.members.size());
  if (on_host) timer_.Reached(event.group, operation, event.time_ns);
}

void Digester::FollowUp(const Event& event) {
  GroupState* group = ById(digest_.groups, event.group);
  if (group == nullptr) return;
  std::vector<Operation>& operations = group->operations;
  const auto found = std::find_if(operations.rbegin(), operations.rend(),
                                  [&](const Operation& held) { return held.id == event.seq; });
  if (found == operations.rend()) return;
  Operation& operation = *found;
  const int64_t sampled_ns = (operation.flags & kOnDevice) != 0 ? event.value : event.time_ns;
  const int64_t at_ns = sampled_ns != 0 ? sampled_ns : event.time_ns;

  if ((event.flags & kUntracked) != 0) {
    group->has_unseen_work = true;
    if (operation.open()) operation.state = OpState::kUnknown;
    return;
  }
  switch (event.kind) {
    case EventKind::kReached:
      operation.flags |= event.flags & kFinishIsBound;
      if ((operation.flags & kOnDevice) == 0) break;
      operation.reached_ns = at_ns;
      if (operation.state == OpState::kEnqueued) operation.state = OpState::kReached;
      timer_.Reached(event.group, operation, sampled_ns);
      break;
    case EventKind::kFinished:
      timer_.Finished(operation, sampled_ns, event.flags);
      if (operation.open()) operation.flags |= event.flags & kFinishIsBound;
      Finish(*group, operation, at_ns);
      break;
    case EventKind::kWaitBegan:
      operation.wait = WaitState::kWaiting;
      timer_.WaitBegan(operation, sampled_ns, event.flags);
      break;
    case EventKind::kWaitEnded:
      operation.wait = WaitState::kOver;
      timer_.WaitEnded(operation, sampled_ns);
      if (operation.open()) operation.flags |= kFinishIsBound;
      Finish(*group, operation, at_ns);
      break;
    case EventKind::kFailed:
      // An aborted kernel returns, so on a device a failure can follow a finish.
      if (operation.state == OpState::kFailed) return;
      operation.state = OpState::kFailed;
      operation.flags |= event.flags & kTimedOut;
      operation.finished_ns = event.time_ns;
      if (digest_.failed_ns == 0) digest_.failed_ns = event.time_ns;
      return;
    case EventKind::kRejected:
      if (!IsPointToPoint(operation.op)) group->next_seq = operation.seq;
      digest_.operations -= operation.op != Op::kJoin;
      operations.erase(std::next(found).base());
      return;
    default:
      return;
  }
  Progress(event.time_ns);
}

void Digester::Finish(GroupState& group, Operation& operation, int64_t at_ns) {
  if (!operation.open()) return;
  operation.state = OpState::kFinished;
  operation.finished_ns = at_ns;
  // A device runs a group's collectives in order, and not all of them report their own finish.
  if ((operation.flags & kOnDevice) != 0 && !IsPointToPoint(operation.op)) {
    for (Operation& earlier : std::span(group.operations.data(), &operation)) {
      if (!earlier.open() || (earlier.flags & kOnDevice) == 0 || IsPointToPoint(earlier.op))
        continue;
      earlier.state = OpState::kFinished;
      earlier.finished_ns = at_ns;
      earlier.flags |= kFinishIsBound;
    }
  }
  if (operation.enqueued_ns > digest_.failed_ns) ForgetFailures();
}

// The script caught the error and went on.
void Digester::ForgetFailures() {
  if (std::exchange(digest_.failed_ns, 0) == 0) return;
  for (GroupState& group : digest_.groups) {
    for (Operation& earlier : group.operations) {
      if (earlier.state == OpState::kFailed) earlier.state = OpState::kUnknown;
    }
  }
}

void Digester::EndStep(const Event& event, uint32_t id) {
  digest_.step_number = event.value;
  digest_.fatal_signal = 0;  // some runtimes handle SIGSEGV in the normal course of things
  if (!digest_.teardown) ForgetFailures();
  Depart(habits_.EndStep());
  Progress(event.time_ns);
  timer_.EndOnHost(id, digest_.steps++, digest_.step_number++);
  digest_.steps_ahead = timer_.steps_open();
  if ((event.flags & kOnDevice) == 0) CloseStep(id, event.time_ns);
}

void Digester::CloseStep(uint32_t id, int64_t at_ns) {
  if (at_ns == 0) {
    timer_.Abandon(id);
  } else if (const std::optional<StepSummary> summary = timer_.Close(id, at_ns)) {
    digest_.summaries.push_back(*summary);
    Thin(digest_);
  }
  digest_.steps_ahead = timer_.steps_open();
}

void Digester::EndPhase(const Event& event) {
  std::vector<OpenPhase>& phases = digest_.phases;
  const auto found = std::find_if(phases.rbegin(), phases.rend(),
                                  [&](const OpenPhase& open) { return open.label == event.group; });
  if (found == phases.rend()) return;
  if (found->kind == PhaseKind::kData) {
    timer_.DataWait({found->began_ns, event.time_ns});
  } else {
    Progress(event.time_ns);
  }
  phases.erase(std::next(found).base());
}

void Digester::Signal(const Event& event) {
  const auto signal = static_cast<int32_t>(event.value);
  if (signal != SIGTERM) {
    if (digest_.fatal_signal == 0) digest_.fatal_signal = signal;
    return;
  }
  using enum Teardown::Reason;
  TearDown({event.time_ns, event.tag != 0 ? kParentSignal : kOtherSignal, signal});
}

void Digester::Progress(int64_t now_ns) {
  if (digest_.teardown && now_ns > digest_.teardown->time_ns) return;
  // Start-up does not recur, so its pauses say nothing about later ones.
  if (digest_.steps - digest_.steps_ahead > 0 && digest_.failed_ns == 0) {
    digest_.longest_pause_ns = std::max(digest_.longest_pause_ns, now_ns - digest_.progress_ns);
  }
  digest_.progress_ns = std::max(digest_.progress_ns, now_ns);
}

void Digester::Depart(std::optional<Departure> departure) {
  if (!departure) return;
  departure->step = digest_.step_number;
  std::vector<Departure>& departures = digest_.departures;
  if (departures.size() >= kDeparturesKept) departures.erase(departures.begin());
  departures.push_back(*departure);
}

}  // namespace stepwatch
