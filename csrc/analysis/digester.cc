#include "analysis/digester.h"

#include <algorithm>
#include <csignal>

#include "analysis/histories.h"
#include "analysis/numerics.h"
#include "analysis/orders.h"
#include "analysis/saves.h"
#include "analysis/step_log.h"

namespace stepwatch {
namespace {

constexpr size_t kDeparturesKept = 32;
constexpr size_t kPhasesKept = 64;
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

// A save or load in the background shows only by its bytes, or it could hide a hang for ever.
bool ShowsProgress(const OpenPhase& phase) {
  return phase.kind == PhaseKind::kUser || (phase.kind != PhaseKind::kData && phase.flags == 0);
}

// Whatever status the script then chooses, and though the scheduler may not wait for it.
bool IsPartOfStop(const Exit& exit, const Digest& rank) {
  if (rank.stop.cause == Stop::Cause::kNone || exit.out_of_memory) return false;
  if (rank.stop.signal == 0) return exit.signal == 0 && (exit.status_known || rank.left_ns != 0);
  return exit.signal == 0 || exit.signal == rank.stop.signal || exit.signal == SIGKILL;
}

}  // namespace

Digester::Digester(Digest snapshot) : digest_(std::move(snapshot)) {
  if (digest_.next_event > 0) habits_.SkipStep();
  if (digest_.totals.began_ns == 0) digest_.totals.began_ns = digest_.progress_ns;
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
                   const bool obeys = digest_.stop.step && raised.type == "SystemExit";
                   if (!digest_.raised && !obeys) {
                     (raised.uncaught ? digest_.raised : digest_.unwinding) = raised;
                   }
                 },
                 [&](const Tick& tick) {
                   SkipTo(tick.events);
                   digest_.tick = tick;
                 },
                 [&](const Exit& exit) {
                   digest_.exit = exit;
                   if (!digest_.raised && exit.code != 0) digest_.raised = digest_.unwinding;
                   const bool is_clean = exit.code == 0 && exit.signal == 0 && digest_.left_ns != 0;
                   if (is_clean && digest_.recovering_ns != 0) ForgetFailures();
                   if (!digest_.teardown && IsPartOfStop(exit, digest_)) {
                     digest_.teardown = {exit.time_ns, Teardown::Reason::kStop,
                                         digest_.stop.signal};
                   }
                 },
                 [&](const Stop& stop) { digest_.stop = stop; },
                 [&](const Teardown& teardown) { TearDown(teardown); },
                 [&](const Sample& sample) { digest_.sample = sample; },
                 [&](const Crash& crash) { digest_.crash = crash; },
                 [&](const Checkpoints& checkpoints) { digest_.checkpoints = checkpoints; },
                 [&](const Workload& workload) { digest_.workload = workload; },
                 [&](const DeviceModel& model) { digest_.device_model = model.name; },
                 [&](const CpuDelays& delays) { LogCpuDelays(digest_, delays); },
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
    const bool was_leaving = digest_.left_ns != 0 && teardown.reason != kLauncherSignalled;
    if (!digest_.raised && was_leaving) digest_.raised = digest_.unwinding;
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
    EndHistory(group);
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
  const bool in_background = (event.flags & kBackground) != 0;
  if (event.site != 0 && !stopping && !in_background) digest_.last_site = event.site;
  switch (event.kind) {
    case EventKind::kStepBegan:
      timer_.Passed(id, event);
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
      if (!stopping) BeginPhase(event, id);
      break;
    case EventKind::kPhaseEnded:
      if (!stopping) EndPhase(event, id);
      break;
    case EventKind::kGcPause:
      timer_.GcPause(event);
      break;
    case EventKind::kGcBegan:
      break;
    case EventKind::kPointReached:
      timer_.PointReached(event.seq, event.value);
      break;
    case EventKind::kStreamWaitBegan:
      if (event.value != 0) timer_.waits().StreamWaitBegan(event.value);
      break;
    case EventKind::kStreamWaitEnded:
      timer_.waits().StreamWaitEnded(event.value);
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
    case EventKind::kGroupFailed:
      if (!stopping) FailGroup(event);
      break;
    case EventKind::kLoss:
      ObserveLoss(digest_.losses, event);
      break;
    default:
      if (!stopping) FollowUp(event);
  }
}

void Digester::ForgetUnwinding(int64_t now_ns) {
  if (digest_.unwinding && digest_.unwinding->time_ns < now_ns) digest_.unwinding.reset();
}

void Digester::EndStep(const Event& event, uint32_t id) {
  digest_.step_number = event.value;
  digest_.fatal_signal = 0;  // some runtimes handle SIGSEGV in the normal course of things
  if (!digest_.teardown) GoOnAfterFailure(event.time_ns);
  ForgetUnwinding(event.time_ns);
  Depart(habits_.EndStep());
  EndOrderOfStep(digest_);
  if (digest_.steps > 0) digest_.totals.saving += Seconds(digest_.save_stalls.pending_ns);
  CountSavesOfStep(digest_.save_stalls, event.time_ns);
  Progress(event.time_ns);
  timer_.EndOnHost(id, event, digest_.steps++);
  ++digest_.step_number;
  digest_.steps_ahead = timer_.steps_open();
  if ((event.flags & kOnDevice) == 0) CloseStep(id, event.time_ns);
}

void Digester::CloseStep(uint32_t id, int64_t at_ns) {
  if (at_ns == 0) {
    timer_.Abandon(id);
  } else if (const std::optional<TimedStep> step = timer_.Close(id, at_ns)) {
    LogStep(digest_, *step);
  }
  digest_.steps_ahead = timer_.steps_open();
}

void Digester::BeginPhase(const Event& event, uint32_t id) {
  if (digest_.phases.size() >= kPhasesKept) return;
  digest_.phases.push_back({.began_ns = event.time_ns,
                            .timeout_ns = event.value,
                            .label = event.group,
                            .site = event.site,
                            .kind = static_cast<PhaseKind>(event.tag),
                            .flags = event.flags});
  if (event.flags == 0) timer_.PhaseBegan(id, event);
  if (ShowsProgress(digest_.phases.back())) Progress(event.time_ns);
}

void Digester::EndPhase(const Event& event, uint32_t id) {
  std::vector<OpenPhase>& phases = digest_.phases;
  auto found = std::find_if(phases.rbegin(), phases.rend(), [&](const OpenPhase& open) {
    return open.label == event.group && open.flags == event.flags;
  });
  // A thread stops being in the background with its first step.
  if (found == phases.rend()) {
    found = std::ranges::find(phases.rbegin(), phases.rend(), event.group, &OpenPhase::label);
  }
  if (found == phases.rend()) return;
  const OpenPhase phase = *found;
  phases.erase(std::next(found).base());
  if (ShowsProgress(phase)) Progress(event.time_ns);
  if (phase.flags == 0) timer_.PhaseEnded(id, event);
  // dcp.save calls torch.save for each tensor, and only the outermost counts.
  if (phase.is_blocking(PhaseKind::kCheckpoint) && !IsBlockedIn(digest_, PhaseKind::kCheckpoint)) {
    digest_.totals.saved_ns = event.time_ns;
    timer_.Saved(event.time_ns - phase.began_ns);
    CountSave(digest_.save_stalls, phase.site, event.time_ns - phase.began_ns);
  }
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

void Digester::Progress(int64_t now_ns, uint8_t flags) {
  if (digest_.teardown && now_ns > digest_.teardown->time_ns) return;
  // Start-up does not recur, so its pauses say nothing about later ones. Nor does a pause that a
  // background thread ends: training may still be standing.
  if (digest_.steps - digest_.steps_ahead > 0 && digest_.failed_ns == 0 &&
      (flags & kBackground) == 0) {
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
