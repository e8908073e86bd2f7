// Turns what one rank does into events. There is one for each process, and it is never destroyed,
// because torch's threads call it until the process is gone.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "record/ring.h"
#include "recorder/adapter_api.h"
#include "recorder/call_sites.h"
#include "recorder/mean_workload.h"

namespace stepwatch {

struct GroupCounters {
  GroupCounters(Group group, size_t size)
      : definition(std::move(group)), size(size), messages(2 * (size + 1)) {}

  std::atomic<uint32_t>& For(const Event& event);

  const Group definition;
  const size_t size;
  GroupCounters* on_second_backend = nullptr;
  std::atomic<uint32_t> collectives = 1;  // number 0 is the group's creation
  std::vector<std::atomic<uint32_t>> messages;
};

class Recorder final : public EventSink {
 public:
  Recorder(int32_t world_size, std::vector<std::string> framework_paths);

  RingWriter& ring() { return ring_; }
  void LoadAdapter(const std::string& path);
  Adapter* adapter() const { return active() ? adapter_ : nullptr; }
  void Deactivate() { active_.store(false, std::memory_order_relaxed); }

  // Callers of this block hold the GIL.
  void BeginStep();
  // These two return whether a step has ended.
  bool EndStep(bool completed);
  bool InferStep();  // does nothing once a step has been marked explicitly
  int64_t last_step() const { return step_number_ - 1; }
  void SetStep(int64_t number);
  uint32_t LabelFor(const std::string& text);
  void BeginPhase(uint32_t label, PhaseKind kind, int64_t timeout_ns);
  void EndPhase(uint32_t label, PhaseKind kind);
  void BeginCollection(bool is_full);
  void EndCollection();
  void EndBackward();
  // As the adapter's.
  bool BeginStreamWait(int device_index, int64_t stream_id);
  void EndStreamWait();
  void GraphReplayed();
  void AddLoss(double value, int64_t given_ns) { AppendLoss(StepOfLoss(), value, given_ns); }
  // `tensor` is a c10::TensorImpl.
  void AddDeviceLoss(void* tensor);
  void SetWorkload(const Workload& given);
  // By the names that UseDevice gets, such as "cuda:0".
  void NameDeviceModel(const std::string& device, std::string model);
  void Leave() { Append({.kind = EventKind::kLeft}); }
  void Add(const Note& note);
  // This rank's part of one save is durable. The last two are latencies of single writes.
  void CheckpointWritten(int64_t step, int64_t bytes, int64_t writing_ns, int64_t p99_ns,
                         int64_t slowest_ns);
  void CheckpointCommitted(Commit commit);

  // Call before declaring a default group. `generation` must be the same on all ranks.
  void BeginGeneration(uint32_t generation);
  // `ranks` is empty if the members are unknown.
  GroupCounters* DeclareGroup(const std::string& name, const std::string& description,
                              std::span<const int32_t> ranks, size_t size, bool is_default);
  // torch names the default group only after the rendezvous.
  void NameGroup(GroupCounters* group, const std::string& name);
  OpRef BeginJoin(GroupCounters* group);

  // Safe in a signal handler.
  uint32_t Append(Event event) {
    if (!active()) return 0;
    event.time_ns = MonotonicNs();
    return ring_.Append(event);
  }

  bool active() const override { return active_.load(std::memory_order_relaxed); }
  GroupCounters* FindGroup(const char* name, const char* description, const int32_t* ranks,
                           size_t size) override;
  GroupCounters* OnSecondBackend(GroupCounters* group, const char* backend) override;
  OpRef Enqueue(GroupCounters* group, Event event) override;
  void Reject(GroupCounters* group, const Event& event, OpRef op) override;
  void FollowUp(EventKind kind, OpRef op, uint8_t flags, int64_t device_ns) override;
  void GroupFailed(GroupCounters* group, uint8_t flags) override;
  void LossArrived(int64_t step, double value, int64_t given_ns) override;
  void LossMissed() override;
  void UseDevice(const char* name) override;
  void PollerSeen() override { ring_.PollerSeen(); }

 private:
  uint32_t Site() { return active() ? sites_.Current() : 0; }
  void AppendStepEnd(uint32_t site);
  int64_t StepOfLoss();
  void AppendLoss(int64_t step, double value, int64_t given_ns);
  void PublishWorkload();
  GroupCounters* Define(Group group, size_t size);
  bool OnBackgroundThread() const;
  bool MarksPoints() const;
  uint8_t ThreadFlags() const { return OnBackgroundThread() ? kBackground : 0; }

  const int32_t world_size_;
  RingWriter ring_;
  CallSites sites_;
  std::atomic<bool> active_ = true;
  Adapter* adapter_ = nullptr;
  std::atomic<pthread_t> stepping_thread_ = pthread_self();

  int64_t step_number_ = 0;
  std::optional<int64_t> ended_step_;
  int64_t steps_since_numbering_ = 0;
  std::optional<bool> losses_follow_optimizer_;
  int step_depth_ = 0;
  bool steps_are_explicit_ = false;
  int64_t collection_began_ns_ = 0;
  uint32_t collection_id_ = 0;  // of its kGcBegan, if it has one
  absl::flat_hash_map<std::string, uint32_t> labels_;
  Checkpoints checkpoints_;
  MeanWorkload workload_;
  Workload published_workload_;

  std::mutex models_mutex_;
  absl::flat_hash_map<std::string, std::string> device_models_;

  std::recursive_mutex groups_mutex_;
  uint32_t generation_ = 0;
  std::deque<GroupCounters> groups_;
  absl::flat_hash_map<std::string, GroupCounters*> groups_by_name_;
};

}  // namespace stepwatch
