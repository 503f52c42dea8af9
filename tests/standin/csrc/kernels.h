// Every ATen operation on a CUDA tensor: CUDA's checks, then the CPU's kernel on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"
#include "random.h"

namespace standin {

using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Names = std::set<std::string>;

// The host needs their result, or its size.
const Names MAKE_THE_HOST_WAIT = {
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique", "_unique2", "unique_dim",
    "unique_consecutive",  "bincount"};
// Their CPU kernels touch no values themselves.
const Names RUN_AS_THEY_ARE = {"as_strided",      "view", "_reshape_alias", "unfold",    "view_as_real",
                               "view_as_complex", "set_", "resize_",        "is_set_to", "native_dropout"};
// Beside pointwise and in-place operations, these take a CPU tensor of one number.
const Names TAKE_CPU_SCALARS = {"where", "floor_divide"};

const auto ABOVE_KERNELS = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

std::atomic<int64_t> launched_kernels = 0;
thread_local int is_within_kernel = false;

std::string name_of(const OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return name.substr(name.find("::") + 2);
}

// The arguments of a call, which are on top of the stack.
std::vector<IValue> arguments_of(const OperatorHandle& op, const Stack& stack) {
  return {stack.end() - op.schema().arguments().size(), stack.end()};
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) map_tensors(value, [&](const Tensor& each) { return found.emplace_back(each); });
  return found;
}

// CUDA loads a kernel at its first launch, and may wait for all the device's work to do so.
void note_launch(const std::string& name, c10::ScalarType type) {
  static Names& loaded = *new Names;
  if (is_within_kernel) return;
  launched_kernels++;
  std::string kernel = c10::str(name, " for ", type);
  bool is_new;
  {
    Lock lock(state_mutex);
    is_new = loaded.insert(kernel).second;
  }
  if (is_new && is_any_stream_stuck()) {
    report("lazy-load", c10::str(kernel, " is first launched on stream ", current_stream));
  }
}

// One call of an operation.
class Launch {
 public:
  Launch(const OperatorHandle& op, Stack& stack)
      : op_(op), name_(name_of(op)), given_(arguments_of(op, stack)), stack_(stack), device_(find_device()) {}

  void run() {
    make_context(device_.index());
    Scoped on(current_device, device_.index());
    c10::impl::ExcludeDispatchKeyGuard below_autograd(ABOVE_KERNELS);
    will_run_ = enqueue();
    size_t first = stack_.size() - given_.size();
    for (size_t i = 0; i < given_.size(); i++) stack_[first + i] = for_cpu(op_.schema().arguments()[i], given_[i]);
    if (makes_the_host_wait()) host_waits(current_stream, name_);
    if (!only_allocates() && name_ != "_local_scalar_dense") {
      auto tensors = tensors_in(given_);
      note_launch(name_, tensors.empty() ? at::kFloat : tensors[0].scalar_type());
    }
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    keep_resized_outputs();
    for (size_t i = 0; first + i < stack_.size(); i++) {
      stack_[first + i] = for_cuda(op_.schema().returns()[i], stack_[first + i]);
    }
  }

 private:
  c10::Device find_device() const {
    for (const IValue& value : given_) {
      if (value.isDevice() && value.toDevice().is_cuda()) return gpu(value.toDevice().index());
    }
    for (const Tensor& tensor : tensors_in(given_)) {
      if (tensor.is_cuda()) return tensor.device();
    }
    return gpu();
  }

  bool only_allocates() const { return name_.starts_with("empty"); }
  bool takes_indices() const { return name_ == "index" || name_ == "_index_put_impl_"; }

  bool takes_cpu_scalars() const {
    if (name_.starts_with("_fused")) return false;
    return op_.hasTag(at::Tag::pointwise) || name_.ends_with('_') || TAKE_CPU_SCALARS.contains(name_);
  }

  bool makes_the_host_wait() const {
    if (name_ == "repeat_interleave") return given_.back().isNone();  // with no output_size
    if (!takes_indices()) return MAKE_THE_HOST_WAIT.contains(name_);
    return std::ranges::any_of(tensors_in(given_[1]),
                               [](auto& index) { return index.is_cpu() || index.scalar_type() == at::kBool; });
  }

  IValue for_cpu(const c10::Argument& argument, const IValue& value) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (argument.name() == "generator") {
      return cpu_generator_of(value.isNone() ? default_generator(device_.index()) : value.toGenerator());
    }
    return map_tensors(value, [&](const Tensor& tensor) { return host_view(argument, tensor); });
  }

  Tensor host_view(const c10::Argument& argument, const Tensor& tensor) {
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    if (tensor.device() != device_) {
      bool is_index = takes_indices() && argument.name() == "indices";
      TORCH_CHECK(tensor.is_cpu() && !writes && (is_index || (tensor.dim() == 0 && takes_cpu_scalars())),
                  "Expected all tensors to be on the same device, but found at least two devices, ", device_, " and ",
                  tensor.device(), "! (argument ", argument.name(), " of ", name_, ")");
      return tensor;
    }
    if (will_run_) check_access(tensor, writes, name_);
    Tensor& view = views_[tensor.unsafeGetTensorImpl()];  // kernels look at whether two arguments are one tensor
    if (!view.defined()) view = on_host(tensor);
    if (!writes) return view;
    return written_.emplace_back(tensor, will_run_ ? view : view.clone()).second;
  }

  void keep_resized_outputs() {
    for (auto& [tensor, view] : written_) {
      bool has_moved = will_run_ && view.storage().data() != tensor.storage().data();
      if (view.sizes() == tensor.sizes() && !has_moved) continue;
      tensor.resize_(view.sizes());
      on_host(tensor).copy_(view);
    }
  }

  IValue for_cuda(const c10::Argument& result, const IValue& value) {
    if (!result.alias_info()) return map_tensors(value, [&](const Tensor& tensor) { return new_output(tensor); });
    for (size_t i = 0; i < given_.size(); i++) {
      auto* alias = op_.schema().arguments()[i].alias_info();
      if (alias && *alias == *result.alias_info()) return given_[i];
    }
    return value;
  }

  Tensor new_output(const Tensor& tensor) {
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided, "The CUDA stand-in lacks sparse tensors: ", name_);
    bool is_an_input = std::ranges::any_of(views_, [&](auto& each) { return each.second.is_alias_of(tensor); });
    Tensor output = on_device(is_an_input ? tensor.clone() : tensor, device_);
    // Also if the kernel never runs, since another stream would then read memory that nothing has filled.
    if (!only_allocates()) check_access(output, /*writes=*/true, name_);
    return output;
  }

  const OperatorHandle& op_;
  std::string name_;
  std::vector<IValue> given_;
  Stack& stack_;
  c10::Device device_;
  bool will_run_ = true;
  std::map<void*, Tensor> views_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void run_kernel(const OperatorHandle& op, Stack* stack) { Launch(op, *stack).run(); }

void run_as_it_is(const OperatorHandle& op, Stack* stack) {
  c10::Device device = (stack->end() - op.schema().arguments().size())->toTensor().device();
  Scoped on(current_device, device.is_cuda() ? device.index() : current_device);
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

// The CPU goes through the list tensor by tensor. CUDA has one kernel for it, if the tensors are of one kind.
void run_foreach(const OperatorHandle& op, Stack* stack) {
  auto tensors = tensors_in(arguments_of(op, *stack));
  bool is_fused = std::ranges::all_of(tensors, [&](auto& each) {
    return each.dim() == 0 || (each.dtype() == tensors[0].dtype() && each.device() == tensors[0].device());
  });
  if (is_fused) note_launch(name_of(op), tensors[0].scalar_type());
  Scoped within(is_within_kernel, is_within_kernel || is_fused);
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

void refuse_kernel(const OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The CUDA stand-in lacks the kernel ", op.operator_name(),
                              ". Add it to tests/standin/cuda_standin/kernels.py, or mark the test real_gpu.");
}

void queue_copy(const Tensor& pinned, const Tensor& values, bool is_to_host) {
  Tensor alias = shaped_like(pinned, pinned.storage(), c10::DispatchKey::CPU);  // the caller may reshape its own
  Lock lock(state_mutex);
  uint64_t tick = stream_clocks[current_stream].ticks[current_stream];
  queued_copies.push_back({current_stream, tick, alias, values, is_to_host});
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  c10::impl::ExcludeDispatchKeyGuard below_autograd(ABOVE_KERNELS);
  if (to.is_meta() || !to.numel()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  make_context((to.is_cuda() ? to : from).device().index());
  bool will_run = enqueue();
  if (will_run && to.is_cuda()) check_access(to, /*writes=*/true, "copy_");
  if (will_run && from.is_cuda()) check_access(from, /*writes=*/false, "copy_");
  Tensor target = to.is_cuda() ? on_host(to) : to;
  Tensor source = from.is_cuda() ? on_host(from) : from;
  const Tensor& host = to.is_cuda() ? from : to;

  if (host.is_cuda()) {
    bool is_memcpy = to.dtype() == from.dtype() && to.strides() == from.strides() && to.is_non_overlapping_and_dense();
    if (is_memcpy) launched_kernels += !is_within_kernel;  // a launch, with nothing to load
    if (!is_memcpy) note_launch("copy_", to.scalar_type());
  } else if (!non_blocking) {
    host_waits(current_stream, to.is_cuda() ? "copy to the device" : "copy to the host");
  } else if (!is_pinned(host.data_ptr()) || !host.is_non_overlapping_and_dense()) {
    if (to.is_cpu()) {
      report("sync", "copy to pageable memory");  // CUDA waits here, though torch's debug mode does not say so
      host_reaches(clock_of(current_stream), "copy to pageable memory");
    }
  } else if (to.is_cuda()) {
    queue_copy(from, from.clone(), /*is_to_host=*/false);
  } else if (will_run) {
    Tensor values = to.clone().copy_(source);
    memset(to.data_ptr(), 0xFF, to.nbytes());  // NaN, until the host has waited
    queue_copy(to, values, /*is_to_host=*/true);
    return to;
  }
  if (will_run) target.copy_(source);
  return to;
}

void record_stream(Tensor& tensor, c10::Stream stream) { record_use(tensor.storage().data_ptr(), stream.id()); }

}  // namespace standin
