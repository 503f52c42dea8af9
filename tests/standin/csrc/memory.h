// Device memory and pinned memory. Both are the host's, with a record of which streams have used them.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <map>
#include <set>

#include "streams.h"

namespace standin {

using at::Tensor;

struct Block {
  c10::Storage memory;
  int home;  // the stream that allocated it, to which torch gives it again as soon as it is freed
  int writer = -1;
  uint64_t written_at = 0;
  std::map<int, uint64_t> used_at;  // by stream
  std::set<int> recorded;           // the streams of record_stream
};

void free_block(void* pointer) {
  auto* block = static_cast<Block*>(pointer);
  if (!is_bad_fork) {
    Lock lock(state_mutex);
    Clock uses;
    for (auto [stream, tick] : block->used_at) uses.ticks[stream] = block->recorded.contains(stream) ? 0 : tick;
    uses_of_freed_memory[block->home].join(uses);
  }
  delete block;
}

c10::DataPtr as_block(c10::Storage memory, c10::Device device) {
  make_context(device.index());
  void* data = memory.mutable_data();
  return {data, new Block{std::move(memory), current_stream}, free_block, device};
}

void record_use(const c10::DataPtr& data, int stream) {
  Lock lock(state_mutex);
  if (auto* block = data.cast_context<Block>(free_block)) block->recorded.insert(stream);
}

// Notes that the work just queued uses the tensor, and reports it if nothing orders that after another stream's use.
void check_access(const Tensor& tensor, bool writes, const std::string& operation) {
  auto* block = tensor.storage().data_ptr().cast_context<Block>(free_block);
  if (!block || !tensor.numel()) return;
  int rival = -1;
  {
    Lock lock(state_mutex);
    auto& known = stream_clocks[current_stream].ticks;
    if (block->writer >= 0 && block->written_at > known[block->writer]) rival = block->writer;
    block->used_at[current_stream] = known[current_stream];
    if (writes) {
      for (auto [stream, tick] : block->used_at) {
        if (tick > known[stream]) rival = stream;
      }
      block->writer = current_stream;
      block->written_at = known[current_stream];
    }
  }
  if (rival < 0) return;
  report("race", c10::str(operation, writes ? " writes" : " reads", " on stream ", current_stream,
                          ", unordered with stream ", rival));
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return as_block(c10::Storage({}, bytes, c10::GetDefaultCPUAllocator()), gpu());
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_allocator;

std::map<const char*, size_t>& pinned_ranges = *new std::map<const char*, size_t>;

void pin(const void* start, size_t bytes) {
  make_context(current_device);
  report("pin", c10::str(bytes));
  Lock lock(state_mutex);
  pinned_ranges[static_cast<const char*>(start)] = bytes;
}

void unpin(const void* start) {
  if (is_bad_fork) return;
  Lock lock(state_mutex);
  pinned_ranges.erase(static_cast<const char*>(start));
}

bool is_pinned(const void* pointer) {
  if (is_bad_fork) return false;
  Lock lock(state_mutex);
  auto* address = static_cast<const char*>(pointer);
  auto next = pinned_ranges.upper_bound(address);
  if (next == pinned_ranges.begin()) return false;
  auto [start, bytes] = *std::prev(next);
  return address < start + bytes;
}

struct PinnedAllocator : c10::Allocator {
  static void release(void* data) {
    unpin(data);
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    bytes = std::bit_ceil(bytes);  // as torch's own does
    void* data = c10::alloc_cpu(bytes);
    pin(data, bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_allocator;

Tensor shaped_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  const auto& storage = tensor.storage();
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, c10::Device(c10::kCPU));
  c10::Storage view({}, storage.nbytes(), std::move(data), c10::GetDefaultCPUAllocator(), /*resizable=*/true);
  return shaped_like(tensor, std::move(view), c10::DispatchKey::CPU);
}

// The same memory, as a CUDA tensor.
Tensor on_device(const Tensor& tensor, c10::Device device) {
  const auto& storage = tensor.storage();
  c10::Storage view({}, storage.nbytes(), as_block(storage, device), &device_allocator, /*resizable=*/true);
  return shaped_like(tensor, std::move(view), c10::DispatchKey::CUDA);
}

}  // namespace standin
