// The order of work. Kernels run at once, and a vector clock for each stream says what a GPU would have promised.
#pragma once

#include <ATen/core/Tensor.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "process.h"

namespace standin {

constexpr int POOL_SIZE = 32;  // torch hands out this many streams of a priority, in turn
constexpr int STREAM_COUNT = 1 + 2 * POOL_SIZE;

// How much of each stream's work is known to be done at some point.
struct Clock {
  std::array<uint64_t, STREAM_COUNT> ticks{};
  bool is_stuck = false;  // the point lies behind a collective that never ends

  void join(const Clock& other) {
    for (int stream = 0; stream < STREAM_COUNT; stream++) ticks[stream] = std::max(ticks[stream], other.ticks[stream]);
    is_stuck |= other.is_stuck;
  }
};

// A non-blocking copy to or from pinned memory, which is not done until the host has waited for it.
struct QueuedCopy {
  int stream;
  uint64_t tick;
  at::Tensor pinned;
  at::Tensor values;
  bool is_to_host;
};

Clock stream_clocks[STREAM_COUNT];
Clock host_clock;
Clock uses_of_freed_memory[STREAM_COUNT];  // which the stream's next work may be given, so it must follow these
std::vector<QueuedCopy>& queued_copies = *new std::vector<QueuedCopy>;
thread_local int current_stream = 0;

constexpr int SYNCS_RAISE = 2;
int sync_debug_mode = 0;

int stream_from_pool(bool is_high_priority) {
  static unsigned handed_out[2] = {};
  Lock lock(state_mutex);
  return 1 + is_high_priority * POOL_SIZE + handed_out[is_high_priority]++ % POOL_SIZE;
}

Clock clock_of(int stream) {
  Lock lock(state_mutex);
  return stream_clocks[stream];
}

void stream_waits(int stream, const Clock& point) {
  Lock lock(state_mutex);
  stream_clocks[stream].join(point);
}

bool is_any_stream_stuck() {
  Lock lock(state_mutex);
  return std::ranges::any_of(stream_clocks, &Clock::is_stuck);
}

// Queues one piece of work on the current stream. Returns whether it would ever run.
bool enqueue() {
  Clock clock, uses;
  {
    Lock lock(state_mutex);
    stream_clocks[current_stream].join(host_clock);
    stream_clocks[current_stream].ticks[current_stream]++;
    clock = stream_clocks[current_stream];
    std::swap(uses, uses_of_freed_memory[current_stream]);
  }
  if (clock.is_stuck) return false;
  for (int other = 0; other < STREAM_COUNT; other++) {
    if (uses.ticks[other] <= clock.ticks[other]) continue;
    report("early-free", c10::str("stream ", current_stream, " may be given memory that was freed, with no ",
                                  "record_stream, while stream ", other, " used it"));
  }
  return true;
}

bool has_host_reached(const Clock& point) {
  Lock lock(state_mutex);
  return !point.is_stuck && std::ranges::equal(point.ticks, host_clock.ticks, std::less_equal());
}

// The host learns that all work up to the point is done, which finishes the copies before it.
void host_reaches(const Clock& point, const std::string& why) {
  if (point.is_stuck) {
    report("blocked", c10::str(why, " on stream ", current_stream));
    while (true) pause();
  }
  std::vector<QueuedCopy> finished;  // freed after the lock, since freeing a tensor may need the GIL
  bool has_changed = false;
  {
    Lock lock(state_mutex);
    host_clock.join(point);
    auto done = std::ranges::stable_partition(queued_copies,
                                              [](auto& copy) { return copy.tick > host_clock.ticks[copy.stream]; });
    finished.assign(done.begin(), done.end());
    queued_copies.erase(done.begin(), done.end());
    for (auto& copy : finished) {
      if (copy.is_to_host) {
        memcpy(copy.pinned.data_ptr(), copy.values.data_ptr(), copy.values.nbytes());
      } else {
        has_changed |= memcmp(copy.pinned.data_ptr(), copy.values.data_ptr(), copy.values.nbytes()) != 0;
      }
    }
  }
  if (has_changed) report("race", "pinned memory was changed while its copy to the device was queued");
}

void host_waits(int stream, const std::string& why) {
  TORCH_CHECK(sync_debug_mode != SYNCS_RAISE, "called a synchronizing CUDA operation");
  report("sync", why);
  host_reaches(clock_of(stream), why);
}

}  // namespace standin
