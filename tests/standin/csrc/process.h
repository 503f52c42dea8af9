// What CUDA keeps for a process: its devices, their contexts, and each thread's current one.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string>

namespace standin {

constexpr int MAX_DEVICES = 8;

// Threads outlive the destructors of statics, so shared state is made with `new` and never freed.
std::recursive_mutex& state_mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

thread_local int current_device = 0;
bool has_context[MAX_DEVICES] = {};
bool is_initialized = false;
bool is_bad_fork = false;

using Reporter = void (*)(const char* kind, const char* what);
Reporter reporter = nullptr;

// It calls Python, so never call it under the lock: a thread that has the GIL may be waiting for that.
void report(const char* kind, const std::string& what) {
  if (reporter) reporter(kind, what.c_str());
}

int device_count() {
  const char* wanted = getenv("STANDIN_GPUS");
  int count = std::min(wanted ? atoi(wanted) : 2, MAX_DEVICES);
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return count;
  if (!*visible || *visible == '-') return 0;
  return std::min<int>(count, 1 + std::count(visible, visible + strlen(visible), ','));
}

c10::Device gpu(int index = -1) { return c10::Device(c10::kCUDA, index < 0 ? current_device : index); }

void make_context(int index) {
  TORCH_CHECK(!is_bad_fork, "CUDA error: initialization error (a forked child has used CUDA)");
  if (index < MAX_DEVICES && has_context[index]) return;
  TORCH_CHECK(index < device_count(), "CUDA error: invalid device ordinal");
  has_context[index] = is_initialized = true;
  report("context", c10::str("cuda:", index));
}

// Gives a thread's variable another value until the end of the scope.
class Scoped {
 public:
  Scoped(int& variable, int value) : variable_(variable), before_(variable) { variable = value; }
  ~Scoped() { variable_ = before_; }

 private:
  int& variable_;
  int before_;
};

}  // namespace standin
