// Puts a kernel for every c10d operation on the BackendSelect dispatch key, which c10d leaves free
// and which is reached in inference mode, in backward passes and from compiled graphs.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "torch/interceptor.h"

namespace stepwatch {
namespace {

constexpr c10::DispatchKeySet kLaterKeys(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);

void ReplaceWork(c10::IValue& boxed, WorkPointer work) {
  if (work) boxed.toObjectRef().setSlot(0, c10::IValue::make_capsule(std::move(work)));
}

// Serves any operation, future ones included.
class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(const OpSchema& schema) : interceptor_(schema) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (!Interceptor::ShouldRecord(keys)) return handle.redispatchBoxed(keys & kLaterKeys, stack);
    const OpSchema& schema = interceptor_.schema();
    const CallFacts call =
        schema.ReadBoxed(stack->data() + stack->size() - schema.argument_count());
    WorkPointer watched = interceptor_.Record(call, [&] {
      handle.redispatchBoxed(keys & kLaterKeys, stack);
      return schema.returns_work() ? Unbox<c10d::Work>(stack->back()) : nullptr;
    });
    if (schema.returns_work()) ReplaceWork(stack->back(), std::move(watched));
  }

 private:
  Interceptor interceptor_;
};

// For the most frequent operations. In inference mode nothing else boxes a call, and boxing would
// cost more than recording does. Each instance serves the one operation with its signature.
template <class Tensors, class... Arguments>
class UnboxedKernel {
 public:
  // False if this version of torch has changed the signature.
  static bool Register(torch::Library& library, const c10::OperatorHandle& handle,
                       const OpSchema& schema) {
    try {
      typed_ = new auto(handle.typed<Result(Arguments...)>());
    } catch (const c10::Error&) {
      return false;
    }
    interceptor_ = new Interceptor(schema);
    library.impl(handle.schema().name().c_str(), TORCH_FN(Run));
    return true;
  }

 private:
  using Result = std::tuple<Tensors, WorkPointer>;

  static Result Run(c10::DispatchKeySet keys, Arguments... arguments) {
    Result result;
    const auto run = [&] {
      result = typed_->redispatch(keys & kLaterKeys, arguments...);
      return std::get<1>(result);
    };
    if (!Interceptor::ShouldRecord(keys)) {
      run();
    } else if (WorkPointer watched =
                   interceptor_->Record(interceptor_->schema().Read(arguments...), run)) {
      std::get<1>(result) = std::move(watched);
    }
    return result;
  }

  static inline const c10::TypedOperatorHandle<Result(Arguments...)>* typed_ = nullptr;
  static inline Interceptor* interceptor_ = nullptr;
};

// Newer versions of torch end each signature with a configuration.
template <class Tensors, class... Arguments, class Options = c10d::AllreduceOptions>
bool RegisterUnboxed(torch::Library& library, const c10::OperatorHandle& handle,
                     const OpSchema& schema) {
  if constexpr (requires { Options::config; }) {
    return UnboxedKernel<Tensors, Arguments..., bool, int64_t, decltype(Options::config)>::Register(
        library, handle, schema);
  } else {
    return UnboxedKernel<Tensors, Arguments..., bool, int64_t>::Register(library, handle, schema);
  }
}

void Register(torch::Library& library, const c10::OperatorHandle& handle, const OpSchema& schema) {
  using Group = const c10::intrusive_ptr<c10d::ProcessGroup>&;
  using Reduction = const c10::intrusive_ptr<c10d::ReduceOp>&;
  using at::Tensor;
  const std::string name = c10::toString(handle.operator_name());
  bool done = false;
  if (name == "c10d::allreduce_") {
    done = RegisterUnboxed<std::vector<Tensor>, at::TensorList, Group, Reduction,
                           const std::optional<Tensor>&>(library, handle, schema);
  } else if (name == "c10d::_allgather_base_") {
    done = RegisterUnboxed<Tensor, Tensor&, Tensor&, Group>(library, handle, schema);
  } else if (name == "c10d::_reduce_scatter_base_") {
    done = RegisterUnboxed<Tensor, Tensor&, Tensor&, Group, Reduction>(library, handle, schema);
  }
  if (!done) {
    library.impl(name.c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(schema)));
  }
}

void BeginBatchKernel(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* /*stack*/) {
  BeginBatch();
}

void EndBatchKernel(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* stack) {
  ReplaceWork(stack->back(), EndBatch(Unbox<c10d::Work>(stack->back())));
}

// The libraries are leaked: destroying one would take its kernels from under running threads.
void RegisterKernels() {
  auto* c10d = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect,
                                  __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto handle =
        name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    if (const auto schema = handle ? OpSchema::Of(handle->schema()) : std::nullopt) {
      Register(*c10d, *handle, *schema);
    }
  }

  // Operators carry a Work from Python to here with no need to match torch's pybind11.
  auto* own =
      new torch::Library(torch::Library::DEF, "stepwatch", std::nullopt, __FILE__, __LINE__);
  const std::string work = "__torch__.torch.classes.c10d.Work?";
  own->def("begin_batch() -> ()", torch::CppFunction::makeFromBoxedFunction<&BeginBatchKernel>());
  own->def(("end_batch(" + work + " work) -> " + work).c_str(),
           torch::CppFunction::makeFromBoxedFunction<&EndBatchKernel>());
}

}  // namespace
}  // namespace stepwatch

extern "C" [[gnu::visibility("default")]] stepwatch::Adapter* stepwatch_attach(
    stepwatch::EventSink* sink) {
  stepwatch::event_sink = sink;
  stepwatch::devices = new stepwatch::Devices(*sink);
  stepwatch::RegisterKernels();
  return stepwatch::devices;
}
