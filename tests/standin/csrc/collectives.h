// NCCL, over gloo. A collective whose peer is gone never ends and raises nothing, and the host runs on past it.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace standin {

// How long a peer still has to join, once a test has said that one never will.
constexpr std::chrono::milliseconds PATIENCE{500};

bool (*are_peers_stalled)() = nullptr;
std::map<std::string, int>& group_streams = *new std::map<std::string, int>;

// A communicator takes its stream from torch's pool when it connects.
int connect(const std::string& group) {
  Lock lock(state_mutex);
  if (!group_streams.contains(group)) group_streams[group] = stream_from_pool(/*is_high_priority=*/false);
  return group_streams[group];
}

struct NcclWork : c10d::Work {
  Clock end;
  std::vector<Tensor> outputs;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  bool is_barrier = false;

  bool wait(std::chrono::milliseconds) override {
    stream_waits(current_stream, end);
    if (is_barrier) host_waits(current_stream, "barrier");
    return true;
  }
  bool isCompleted() override { return !end.is_stuck; }
  std::vector<Tensor> result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

// Whether gloo's work has ended, and false if its peers have stalled. It throws if the connection is lost.
bool wait_for_peers(c10d::Work& work) {
  for (bool is_last_chance = false;; is_last_chance = are_peers_stalled()) {
    try {
      return work.wait(PATIENCE);
    } catch (const c10::Error&) {
      if (work.isCompleted()) return work.wait();
      if (is_last_chance) return false;
    }
  }
}

// Runs the call on the stack through gloo. Returns whether it has ended.
bool exchange(const OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack, const std::string& group) {
  try {
    op.redispatchBoxed(keys, &stack);
    auto work = stack.back().toCustomClass<c10d::Work>();
    bool is_pairwise = name_of(op) == "send" || name_of(op).starts_with("recv");  // a timeout would close the pair
    if (is_pairwise ? work->wait() : wait_for_peers(*work)) return true;
    report("peer-stalled", group);
  } catch (const std::exception& error) {
    if (!strstr(error.what(), "gloo/transport")) throw;
    report("peer-lost", group);
  }
  return false;
}

void run_collective(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has(c10::DispatchKey::CUDA)) return op.redispatchBoxed(keys, stack);
  std::string name = name_of(op);
  std::vector<IValue> given = arguments_of(op, *stack);
  auto group = given[*op.schema().argumentIndexWithName("process_group")].toCustomClass<c10d::ProcessGroup>();
  bool is_gloo = group->getBackendType() == c10d::ProcessGroup::GLOO;
  if (is_gloo && name == "barrier") return op.redispatchBoxed(keys, stack);

  // Since torch 2.8, only an asynchronous collective runs on the communicator's stream.
  int stream = connect(group->getGroupName());
  auto async_op = op.schema().argumentIndexWithName("async_op");
  if (async_op && !given[*async_op].toBool()) stream = current_stream;
  stream_waits(stream, clock_of(current_stream));
  Scoped on(current_stream, stream);
  c10::impl::ExcludeDispatchKeyGuard below_autograd(ABOVE_KERNELS);
  bool will_run = enqueue();

  // gloo works on copies, so that a collective which never ends changes nothing. The first argument is the output.
  size_t first = stack->size() - given.size();
  for (size_t i = 0; i < given.size(); i++) {
    (*stack)[first + i] = map_tensors(given[i], [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.is_cuda(), "Tensors must be CUDA and dense");
      TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
      if (will_run) check_access(tensor, /*writes=*/i == 0, name);
      record_use(tensor.storage().data_ptr(), stream);  // torch holds it until the work is done
      return on_host(tensor).clone();
    });
  }
  auto work = c10::make_intrusive<NcclWork>();
  work->outputs = tensors_in(given[0]);
  auto results = tensors_in((*stack)[first]);
  report("collective", name);
  if (will_run && exchange(op, keys, *stack, group->getGroupName())) {
    for (size_t i = 0; i < results.size(); i++) on_host(work->outputs[i]).copy_(results[i]);
  } else {
    stream_waits(stream, Clock{.is_stuck = true});
  }

  work->end = clock_of(stream);
  work->is_barrier = name == "barrier";
  std::vector<c10::Device> devices{tensors_in(given)[0].device()};
  work->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  work->future->markCompleted(IValue(work->outputs));
  stack->resize(first);
  if (op.schema().returns().size() == 2) stack->push_back(given[0]);
  stack->emplace_back(c10::intrusive_ptr<c10d::Work>(work));
}

}  // namespace standin
