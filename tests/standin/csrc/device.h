// The two interfaces through which the rest of torch reaches a device. An event is a stream's clock at one moment.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"
#include "random.h"

namespace standin {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  static Stream stream(int id, Device device) { return Stream(Stream::UNSAFE, gpu(device.index()), id); }
  static Clock& point(void* event) { return *static_cast<Clock*>(event); }
  static bool is_done(const Clock& clock) {
    if (!clock.is_stuck) host_reaches(clock, "query");
    return !clock.is_stuck;
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return gpu(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = gpu(device.index()).index(); }
  Device exchangeDevice(Device device) const override {
    Device before = gpu();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex) const override {
    Clock all;
    for (int id = 0; id < STREAM_COUNT; id++) all.join(clock_of(id));
    report("sync", "cuda.synchronize");
    host_reaches(all, "cuda.synchronize");
  }

  Stream getStream(Device device) const override { return stream(current_stream, device); }
  Stream getDefaultStream(Device device) const override { return stream(0, device); }
  Stream getStreamFromGlobalPool(Device device, bool is_high_priority) const override {
    return stream(stream_from_pool(is_high_priority), device);
  }
  Stream getNewStream(Device device, int priority) const override {
    make_context(gpu(device.index()).index());
    return getStreamFromGlobalPool(device, priority < 0);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(std::exchange(current_stream, next.id()), next.device());
  }
  bool queryStream(const Stream& stream) const override { return is_done(clock_of(stream.id())); }
  void synchronizeStream(const Stream& stream) const override { host_waits(stream.id(), "Stream.synchronize"); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_use(data, stream.id());
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock;
    point(*event) = clock_of(stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    if (event) stream_waits(stream.id(), point(event));
  }
  bool queryEvent(void* event) const override { return !event || is_done(point(event)); }
  void synchronizeEvent(void* event) const override {
    if (!event || has_host_reached(point(event))) return;
    report("event-wait", "Event.synchronize");
    host_reaches(point(event), "Event.synchronize");
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count(); }
  bool hasCUDA() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex current_device() const override { return standin::current_device; }
  DeviceIndex getCurrentDevice() const override { return standin::current_device; }
  bool hasPrimaryContext(DeviceIndex index) const override { return has_context[index]; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

}  // namespace standin
