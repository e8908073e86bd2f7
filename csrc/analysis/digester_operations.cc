// The part of the first stage that follows operations, from enqueued to finished.

#include <algorithm>

#include "analysis/digester.h"
#include "analysis/histories.h"
#include "analysis/orders.h"

namespace stepwatch {
namespace {

constexpr size_t kPartnersKept = 64;
constexpr size_t kOpenOperationsKept = 4096;
// torch's watchdog takes the process down a minute after a timeout, even if the job has gone on.
constexpr int64_t kDeviceRecoveryNs = 120 * kSecond;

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
    return !operation.open() || (flooded && operation.merely_posted());
  };
  operations.erase(std::remove_if(operations.begin(), recent, is_old), recent);
  // The oldest show where the device is, so a host that runs far ahead loses the newer ones.
  if (operations.size() > kOpenOperationsKept) {
    operations.erase(operations.begin() + kOpenOperationsKept / 2,
                     operations.end() - static_cast<ptrdiff_t>(kept));
    group.has_unseen_work = true;
  }
}

}  // namespace

void Digester::Enqueue(const Event& event, uint32_t id) {
  GroupState* group = ById(digest_.groups, event.group);
  if (group == nullptr) return;
  Progress(event.time_ns, event.flags);
  digest_.left_ns = 0;
  digest_.generation = std::max(digest_.generation, group->group.generation);
  group->missed_events = false;
  group->has_unseen_work |= (event.flags & (kCaptured | kUntracked)) != 0;
  if ((event.flags & kCaptured) != 0) return;

  const bool on_host = (event.flags & kOnDevice) == 0;
  Operation operation{.step = digest_.step_number,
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
  if (!IsPointToPoint(event.op)) ExtendHistory(*group, operation);
  Trim(*group, digest_.groups.size());
  group->operations.push_back(operation);

  std::vector<int32_t>& partners = digest_.partners;
  if (!IsPointToPoint(event.op)) {
    group->next_seq = event.seq + 1;
  } else if (partners.size() < kPartnersKept && std::ranges::count(partners, operation.peer) == 0) {
    partners.push_back(operation.peer);
  }
  if (event.op == Op::kJoin || (event.flags & kBackground) != 0) return;
  Depart(habits_.Observe(
      {.group = event.group, .site = event.site, .peer = operation.peer, .op = event.op}));
  ExtendOrder(digest_, event.group, operation);
  timer_.Enqueued(id, event, operation.peer, group->group.members.size());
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
  const bool is_of_step = (operation.flags & kBackground) == 0 && operation.op != Op::kJoin;
  const bool is_timed = is_of_step && sampled_ns != 0;

  if ((event.flags & kUntracked) != 0) {
    if (is_of_step) timer_.waits().Miss();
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
      if (is_of_step) timer_.Reached(event.group, operation, sampled_ns);
      break;
    case EventKind::kFinished:
      if (is_timed && (event.flags & kFinishIsBound) == 0) {
        timer_.waits().Finished(operation, at_ns);
      }
      if (operation.open()) operation.flags |= event.flags & kFinishIsBound;
      Finish(*group, operation, at_ns);
      break;
    case EventKind::kWaitBegan:
      operation.wait = WaitState::kWaiting;
      if (is_timed) timer_.waits().WaitBegan(event.group, operation, at_ns, event.flags);
      break;
    case EventKind::kWaitEnded:
      operation.wait = WaitState::kOver;
      if (is_timed) timer_.waits().WaitEnded(operation, at_ns);
      if (operation.open()) operation.flags |= kFinishIsBound;
      Finish(*group, operation, at_ns);
      break;
    case EventKind::kFailed:
      EndHistory(*group);  // a member may try again alone
      Fail(operation, event);
      return;
    case EventKind::kRejected:
      if (!IsPointToPoint(operation.op)) {
        RetractHistory(*group, operation);
        group->next_seq = operation.seq;
      }
      digest_.operations -= operation.op != Op::kJoin;
      operations.erase(std::next(found).base());
      return;
    default:
      return;
  }
  Progress(event.time_ns, operation.flags);
}

void Digester::Finish(GroupState& group, Operation& operation, int64_t at_ns) {
  if (!operation.open()) return;
  operation.state = OpState::kFinished;
  operation.finished_ns = at_ns;
  // A device runs a group's collectives in order, and not all of them report their own finish.
  if ((operation.flags & kOnDevice) != 0 && !IsPointToPoint(operation.op)) {
    for (Operation& earlier : std::span(group.operations.data(), &operation)) {
      if (!earlier.open() || (earlier.flags & kOnDevice) == 0 || IsPointToPoint(earlier.op)) {
        continue;
      }
      earlier.state = OpState::kFinished;
      earlier.finished_ns = at_ns;
      earlier.flags |= kFinishIsBound;
    }
  }
  ForgetUnwinding(operation.enqueued_ns);
  if (operation.enqueued_ns > digest_.failed_ns) {
    operation.op == Op::kJoin ? ForgetFailures() : GoOnAfterFailure(operation.enqueued_ns);
  }
}

// An aborted kernel returns, so on a device a failure can follow a finish.
void Digester::Fail(Operation& operation, const Event& event) {
  if (operation.state == OpState::kFailed) return;
  if (digest_.failed_ns == 0) digest_.failed_ns = event.time_ns;
  digest_.failed_on_device |= (operation.flags & kOnDevice) != 0;
  // torch's clock starts at the enqueue, so it also runs out on a device that never got there.
  if (operation.state == OpState::kEnqueued && (event.flags & kTimedOut) != 0) return;
  operation.state = OpState::kFailed;
  operation.flags |= event.flags & kTimedOut;
  operation.finished_ns = event.time_ns;
}

void Digester::FailGroup(const Event& event) {
  GroupState* group = ById(digest_.groups, event.group);
  if (group == nullptr) return;
  for (Operation& operation : group->operations) {
    if (operation.state == OpState::kReached && (operation.flags & kOnDevice) != 0) {
      Fail(operation, event);
    }
  }
}

// On the host, progress means that the script caught the error. On a device it may only mean that
// the kernel was aborted, and the script has not heard of it yet.
void Digester::GoOnAfterFailure(int64_t now_ns) {
  if (digest_.failed_ns == 0) return;
  if (digest_.recovering_ns == 0) digest_.recovering_ns = now_ns;
  if (!digest_.failed_on_device || now_ns - digest_.recovering_ns >= kDeviceRecoveryNs) {
    ForgetFailures();
  }
}

void Digester::ForgetFailures() {
  digest_.failed_on_device = false;
  digest_.recovering_ns = 0;
  if (std::exchange(digest_.failed_ns, 0) == 0) return;
  for (GroupState& group : digest_.groups) {
    for (Operation& earlier : group.operations) {
      if (earlier.state == OpState::kFailed) earlier.state = OpState::kUnknown;
    }
  }
}

}  // namespace stepwatch
