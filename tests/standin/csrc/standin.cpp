// A stand-in for libtorch_cuda: it takes the CUDA dispatch key in a CPU build of torch. See docs/development.md.
//
// The parts are headers of this one translation unit, since torch's own headers take most of the time to compile.
#include <pthread.h>
#include <torch/library.h>

#include "collectives.h"
#include "device.h"

namespace at {
using CUDAHooks = standin::Hooks;  // torch looks them up by this name
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, standin::DeviceGuard);

namespace standin {

using Key = c10::DispatchKey;

// A library's kernels stay registered for as long as it lives.
torch::Library& library(const char* space, Key key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

template <auto function>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

void register_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto& aten = library("aten", Key::CUDA);
  auto& c10d = library("c10d", Key::BackendSelect);  // above the CUDA kernels that c10d has in every build
  for (const auto& full_name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(full_name);
    if (!op || !op->hasSchema()) continue;
    std::string name = c10::toString(full_name);
    bool has_cuda = op->hasKernelForDispatchKey(Key::CUDA);
    if (name.starts_with("c10d::") && has_cuda) c10d.impl(name.c_str(), boxed<run_collective>());
    if (!name.starts_with("aten::") || has_cuda) continue;
    if (op->hasKernelForDispatchKey(Key::CPU)) {
      aten.impl(name.c_str(), RUN_AS_THEY_ARE.contains(name_of(*op)) ? boxed<run_as_it_is>() : boxed<run_kernel>());
    } else if (name.starts_with("aten::_foreach_") && op->hasKernelForDispatchKey(Key::CompositeExplicitAutograd)) {
      aten.impl(name.c_str(), boxed<run_foreach>());
    }
  }
  aten.impl("copy_", copy);
  aten.impl("record_stream", record_stream);
  aten.impl("convolution", boxed<run_kernel>());  // they would look for cuDNN
  aten.impl("convolution_backward", boxed<run_kernel>());
  library("_", Key::CUDA).fallback(boxed<refuse_kernel>());
}

// What cuda_standin calls through ctypes.
extern "C" {

void standin_start(Reporter report, bool (*are_stalled)()) {
  reporter = report;
  are_peers_stalled = are_stalled;
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  pthread_atfork(nullptr, nullptr, [] { is_bad_fork |= is_initialized; });
  register_kernels();
}
void standin_stop_reporting() { reporter = nullptr; }
void standin_initialize() { is_initialized = true; }
int standin_is_bad_fork() { return is_bad_fork; }
int standin_device_count() { return device_count(); }
int standin_device() { return current_device; }
void standin_set_device(int index) { current_device = index; }
void standin_make_context(int index) { make_context(index); }
int standin_stream() { return current_stream; }
void standin_set_stream(int stream) { current_stream = stream; }
int standin_sync_debug_mode() { return sync_debug_mode; }
void standin_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
const void* standin_generator(int index) { return &default_generator(index); }
void standin_pin(const void* start, size_t bytes) { pin(start, bytes); }
void standin_unpin(const void* start) { unpin(start); }
int standin_launched_kernels() { return launched_kernels; }

void standin_new_group(const char* name, bool is_eager) {
  Lock lock(state_mutex);
  group_streams.erase(name);  // torch uses the names of destroyed groups again
  if (is_eager) connect(name);
}
}

}  // namespace standin
