#include "recorder/recorder.h"

#include <dlfcn.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "checkpoint/loss_guard.h"
#include "record/losses.h"

namespace stepwatch {
namespace {

// Young-generation collections are too short and too many to be worth an event each.
constexpr int64_t kShortestRecordedCollectionNs = kMillisecond / 10;

uint64_t GroupKey(const std::string& name, uint32_t generation, std::span<const int32_t> ranks) {
  uint64_t key = Mix(generation);
  for (const unsigned char character : name) key = Mix(key + character);
  for (const int32_t rank : ranks) key = Mix(key + rank);
  return key;
}

bool IsGiven(const std::string& description) {
  return !description.empty() && description != "undefined";
}

}  // namespace

std::atomic<uint32_t>& GroupCounters::For(const Event& event) {
  if (!IsPointToPoint(event.op)) return collectives;
  const size_t slot = 2 * (static_cast<size_t>(event.peer) + 1) + (event.op == Op::kSend);
  return messages[slot < messages.size() ? slot : 0];
}

Recorder::Recorder(int32_t world_size, std::vector<std::string> framework_paths)
    : world_size_(world_size), sites_(ring_, std::move(framework_paths)) {}

void Recorder::LoadAdapter(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* attach = library != nullptr ? dlsym(library, kAttachSymbol) : nullptr;
  if (attach == nullptr) throw std::runtime_error(dlerror());
  adapter_ = reinterpret_cast<AttachFunction>(attach)(this);
}

void Recorder::BeginStep() {
  steps_are_explicit_ = true;
  if (step_depth_++ == 0) Append({.site = Site(), .kind = EventKind::kStepBegan});
}

bool Recorder::EndStep(bool completed) {
  if (step_depth_ == 0) return false;  // the recording began within this step
  if (--step_depth_ > 0 || !completed) return false;
  AppendStepEnd(0);
  return true;
}

bool Recorder::InferStep() {
  if (steps_are_explicit_) return false;
  AppendStepEnd(Site());
  return true;
}

void Recorder::AppendStepEnd(uint32_t site) {
  if (OnBackgroundThread()) stepping_thread_ = pthread_self();
  const bool on_device = adapter() != nullptr && adapter_->HasDevice();
  const uint32_t id = Append({.value = step_number_++,
                              .site = site,
                              .kind = EventKind::kStepEnded,
                              .flags = static_cast<uint8_t>(on_device ? kOnDevice : 0)});
  if (on_device) adapter_->MarkStep(id, step_number_);
  ended_step_ = last_step();
  ++steps_since_numbering_;
  workload_.EndStep();
  PublishWorkload();
}

// Between marked steps, a loss is that of the step before. Inferred steps have no such gap, so the
// first loss shows on which side of the optimizer's step the script gives them.
int64_t Recorder::StepOfLoss() {
  if (!losses_follow_optimizer_) losses_follow_optimizer_ = steps_since_numbering_ == 1;
  const bool is_late = steps_are_explicit_ ? step_depth_ == 0 : *losses_follow_optimizer_;
  return is_late ? ended_step_.value_or(step_number_) : step_number_;
}

void Recorder::AppendLoss(int64_t step, double value, int64_t given_ns) {
  if (active()) ring_.Append(Loss{step, value, given_ns}.ToEvent(MonotonicNs()));
}

void Recorder::AddDeviceLoss(void* tensor) {
  if (adapter() != nullptr && adapter_->HasDevice() && adapter_->MarkLoss(tensor, StepOfLoss())) {
    checkpoint::LossGuard::OfProcess().Expect();
  }
}

void Recorder::LossArrived(int64_t step, double value, int64_t given_ns) {
  AppendLoss(step, value, given_ns);
  checkpoint::LossGuard::OfProcess().Observe(value, given_ns);
  checkpoint::LossGuard::OfProcess().Delivered();
}

void Recorder::LossMissed() { checkpoint::LossGuard::OfProcess().Delivered(); }

void Recorder::SetWorkload(const Workload& given) {
  workload_.Set(given);
  PublishWorkload();
}

void Recorder::PublishWorkload() {
  const Workload mean = workload_.mean();
  if (!active() || mean.Fields() == std::as_const(published_workload_).Fields()) return;
  published_workload_ = mean;
  ring_.ReplaceWorkload(mean);
}

void Recorder::NameDeviceModel(const std::string& device, std::string model) {
  const std::lock_guard lock(models_mutex_);
  device_models_[device] = std::move(model);
}

void Recorder::UseDevice(const char* name) {
  Add(DeviceInUse{name});
  const std::lock_guard lock(models_mutex_);
  if (const auto model = device_models_.find(name); model != device_models_.end()) {
    Add(DeviceModel{model->second});
  }
}

void Recorder::SetStep(int64_t number) {
  step_number_ = number;
  steps_since_numbering_ = 0;
  Append({.value = number, .kind = EventKind::kStepRenumbered});
}

uint32_t Recorder::LabelFor(const std::string& text) {
  if (const auto known = labels_.find(text); known != labels_.end()) return known->second;
  const auto id = static_cast<uint32_t>(labels_.size() + 1);
  if (!active() || !ring_.Add(Label{id, text})) return 0;
  return labels_[text] = id;
}

void Recorder::BeginPhase(uint32_t label, PhaseKind kind, int64_t timeout_ns) {
  const uint32_t id = Append({.value = timeout_ns,
                              .site = Site(),
                              .group = label,
                              .tag = static_cast<int32_t>(kind),
                              .kind = EventKind::kPhaseBegan,
                              .flags = ThreadFlags()});
  const bool may_run_dry = kind == PhaseKind::kData || kind == PhaseKind::kUser;
  if (may_run_dry && MarksPoints()) adapter_->MarkPoint(id);
}

void Recorder::EndPhase(uint32_t label, PhaseKind kind) {
  const uint32_t id =
      Append({.group = label, .kind = EventKind::kPhaseEnded, .flags = ThreadFlags()});
  if (kind == PhaseKind::kUser && MarksPoints()) adapter_->MarkPoint(id);
}

// Any allocation can start a collection, so this takes no lock and looks up no call site.
void Recorder::BeginCollection(bool is_full) {
  collection_id_ = 0;
  if (is_full && MarksPoints()) {
    collection_id_ = Append({.kind = EventKind::kGcBegan});
    adapter_->MarkPoint(collection_id_);
  }
  collection_began_ns_ = MonotonicNs();
}

void Recorder::EndCollection() {
  const int64_t began_ns = std::exchange(collection_began_ns_, 0);
  const int64_t duration = MonotonicNs() - began_ns;
  if (began_ns != 0 && (collection_id_ != 0 || duration >= kShortestRecordedCollectionNs)) {
    Append({.value = duration, .seq = collection_id_, .kind = EventKind::kGcPause});
  }
}

void Recorder::EndBackward() {
  if (MarksPoints()) adapter_->MarkPoint(0);
}

bool Recorder::MarksPoints() const {
  return adapter() != nullptr && !OnBackgroundThread() && adapter_->TimesCurrentStream();
}

bool Recorder::BeginStreamWait(int device_index, int64_t stream_id) {
  return adapter() != nullptr && !OnBackgroundThread() &&
         adapter_->BeginStreamWait(device_index, stream_id);
}

void Recorder::EndStreamWait() {
  if (adapter() != nullptr) adapter_->EndStreamWait();
}

void Recorder::GraphReplayed() {
  if (adapter() != nullptr && adapter_->HasDevice()) {
    adapter_->MarkReplay();
  } else {
    Append({.kind = EventKind::kGraphReplayed});
  }
}

void Recorder::Add(const Note& note) {
  if (active()) ring_.Add(note);
}

void Recorder::CheckpointWritten(int64_t step, int64_t bytes, int64_t writing_ns, int64_t p99_ns,
                                 int64_t slowest_ns) {
  ++checkpoints_.saves;
  checkpoints_.bytes += bytes;
  checkpoints_.writing_ns += writing_ns;
  checkpoints_.p99_ns = std::max(checkpoints_.p99_ns, p99_ns);
  checkpoints_.slowest_ns = std::max(checkpoints_.slowest_ns, slowest_ns);
  checkpoints_.written_step = step;
  if (active()) ring_.Replace(checkpoints_);
}

void Recorder::CheckpointCommitted(Commit commit) {
  checkpoints_.committed = std::move(commit);
  if (active()) ring_.Replace(checkpoints_);
}

void Recorder::BeginGeneration(uint32_t generation) {
  const std::lock_guard lock(groups_mutex_);
  generation_ = generation;
  groups_by_name_.clear();
}

GroupCounters* Recorder::Define(Group group, size_t size) {
  group.id = static_cast<uint32_t>(groups_.size() + 1);
  Add(group);
  return &groups_.emplace_back(std::move(group), size);
}

GroupCounters* Recorder::DeclareGroup(const std::string& name, const std::string& description,
                                      std::span<const int32_t> ranks, size_t size,
                                      bool is_default) {
  const std::lock_guard lock(groups_mutex_);
  const std::string shown = IsGiven(description) ? description : name;
  GroupCounters* group = Define({.key = GroupKey(is_default ? "" : name, generation_, ranks),
                                 .generation = generation_,
                                 .is_default = is_default,
                                 .name = is_default ? "default" : shown,
                                 .members = Members::Of(ranks)},
                                size);
  NameGroup(group, name);
  return group;
}

GroupCounters* Recorder::OnSecondBackend(GroupCounters* group, const char* backend) {
  const std::lock_guard lock(groups_mutex_);
  if (group->on_second_backend == nullptr) {
    Group twin = group->definition;
    twin.key = Mix(twin.key);
    twin.name += std::string(" on ") + backend;
    group->on_second_backend = Define(std::move(twin), group->size);
  }
  return group->on_second_backend;
}

void Recorder::NameGroup(GroupCounters* group, const std::string& name) {
  const std::lock_guard lock(groups_mutex_);
  if (!name.empty()) groups_by_name_[name] = group;
}

GroupCounters* Recorder::FindGroup(const char* name, const char* description, const int32_t* ranks,
                                   size_t size) {
  const std::lock_guard lock(groups_mutex_);
  if (const auto known = groups_by_name_.find(name); known != groups_by_name_.end()) {
    return known->second;
  }
  // Without a name, nothing ties this group to the same one on another rank.
  std::vector<int32_t> members;
  if (*name != '\0' && ranks != nullptr) {
    members.assign(ranks, ranks + size);
  } else if (*name != '\0' && size == static_cast<size_t>(world_size_)) {
    members.resize(size);
    std::iota(members.begin(), members.end(), 0);
  }
  return DeclareGroup(name, description, members, size, false);
}

OpRef Recorder::BeginJoin(GroupCounters* group) {
  return {group->definition.id, Append({.site = Site(),
                                        .group = group->definition.id,
                                        .kind = EventKind::kEnqueued,
                                        .op = Op::kJoin})};
}

// The backward pass of a device runs on threads of torch's own, while the stepping thread waits.
bool Recorder::OnBackgroundThread() const {
  if (pthread_self() == stepping_thread_.load(std::memory_order_relaxed)) return false;
  thread_local const bool runs_backward = [] {
    char name[16] = {};
    pthread_getname_np(pthread_self(), name, sizeof name);
    return std::string_view(name).starts_with("pt_autograd");
  }();
  return !runs_backward;
}

OpRef Recorder::Enqueue(GroupCounters* group, Event event) {
  event.kind = EventKind::kEnqueued;
  event.group = group->definition.id;
  event.site = Site();
  event.flags |= ThreadFlags();
  if ((event.flags & kCaptured) == 0) {
    event.seq = group->For(event).fetch_add(1, std::memory_order_relaxed);
  }
  return {group->definition.id, Append(event)};
}

void Recorder::Reject(GroupCounters* group, const Event& event, OpRef op) {
  if ((event.flags & kCaptured) == 0) group->For(event).fetch_sub(1, std::memory_order_relaxed);
  FollowUp(EventKind::kRejected, op, 0, 0);
}

void Recorder::GroupFailed(GroupCounters* group, uint8_t flags) {
  Append({.group = group->definition.id, .kind = EventKind::kGroupFailed, .flags = flags});
}

void Recorder::FollowUp(EventKind kind, OpRef op, uint8_t flags, int64_t device_ns) {
  Append({.value = device_ns, .seq = op.id, .group = op.group, .kind = kind, .flags = flags});
}

}  // namespace stepwatch
