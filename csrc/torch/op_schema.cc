#include "torch/op_schema.h"

#include <string_view>
#include <utility>

namespace stepwatch {
namespace {

Op OpNamed(std::string_view name) {
  // Longer names first, since they hold the shorter ones.
  constexpr std::pair<std::string_view, Op> kStems[] = {{"allreduce", Op::kAllReduce},
                                                        {"allgather", Op::kAllGather},
                                                        {"reduce_scatter", Op::kReduceScatter},
                                                        {"alltoall", Op::kAllToAll},
                                                        {"broadcast", Op::kBroadcast},
                                                        {"reduce", Op::kReduce},
                                                        {"gather", Op::kGather},
                                                        {"scatter", Op::kScatter},
                                                        {"barrier", Op::kBarrier},
                                                        {"send", Op::kSend},
                                                        {"recv", Op::kRecv}};
  for (const auto& [stem, op] : kStems) {
    if (name.find(stem) != std::string_view::npos) return op;
  }
  return Op::kOther;
}

void AddTensors(const c10::IValue& value, const c10::TensorImpl*& first, int64_t& bytes) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) AddTensors(item, first, bytes);
  } else if (value.isTensor() && value.toTensor().defined()) {
    const c10::TensorImpl* tensor = value.toTensor().unsafeGetTensorImpl();
    bytes += tensor->numel() * static_cast<int64_t>(tensor->itemsize());
    if (first == nullptr) first = tensor;
  }
}

}  // namespace

std::optional<OpSchema> OpSchema::Of(const c10::FunctionSchema& schema) {
  const std::optional<int> group = schema.argumentIndexWithName("process_group");
  if (!group) return std::nullopt;
  OpSchema result;
  result.op_ = OpNamed(schema.name());
  result.argument_count_ = schema.arguments().size();
  result.group_ = *group;
  const bool sized_by_input =
      result.op_ == Op::kReduceScatter || result.op_ == Op::kGather || result.op_ == Op::kAllToAll;
  result.sized_ = sized_by_input ? 1 : 0;
  for (const char* name : {"root_rank", "dst", "src"}) {
    if (!result.peer_) result.peer_ = schema.argumentIndexWithName(name);
  }
  result.tag_ = schema.argumentIndexWithName("tag");
  result.async_ = schema.argumentIndexWithName("async_op");
  result.returns_work_ =
      !schema.returns().empty() && schema.returns().back().type()->str().ends_with(".Work");
  return result;
}

OpSchema::Call OpSchema::Read(const c10::IValue* arguments) const {
  Call call;
  Event& event = call.event;
  event.op = op_;
  if (peer_) event.peer = static_cast<int32_t>(arguments[*peer_].toInt());
  if (tag_) event.tag = static_cast<int32_t>(arguments[*tag_].toInt());
  if (async_ ? arguments[*async_].toBool() : returns_work_) event.flags = kAsync;

  const c10::TensorImpl* first = nullptr;
  AddTensors(arguments[sized_], first, event.value);
  if (first == nullptr) return call;
  call.device = first->device();
  if (op_ == Op::kBarrier) {
    event.value = 0;  // its tensor only picks the device
    return call;
  }
  event.dtype = static_cast<uint8_t>(first->dtype().toScalarType());
  if (!tag_ && event.flags == kAsync) {
    const auto storage =
        reinterpret_cast<uintptr_t>(first->unsafe_storage().unsafeGetStorageImpl());
    event.tag = static_cast<int32_t>(Mix(storage + first->storage_offset()) | 1);
  }
  return call;
}

}  // namespace stepwatch
