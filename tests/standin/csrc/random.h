// A CUDA generator, which draws from a CPU generator of its own.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "process.h"

namespace standin {

struct CudaGenerator : c10::GeneratorImpl {
  at::Generator cpu;

  CudaGenerator(c10::Device device, at::Generator cpu)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)), cpu(std::move(cpu)) {}
  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<CudaGenerator>(device(), cpu);
  }
  CudaGenerator* clone_impl() const override { return new CudaGenerator(device(), cpu.clone()); }
};

at::Generator new_generator(int index) {
  return at::make_generator<CudaGenerator>(gpu(index), at::detail::createCPUGenerator());
}

const at::Generator& default_generator(int index) {
  static auto* generators = new at::Generator[MAX_DEVICES];
  Lock lock(state_mutex);
  at::Generator& generator = generators[gpu(index).index()];
  if (!generator.defined()) generator = new_generator(index);
  return generator;
}

at::Generator cpu_generator_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<CudaGenerator>()->cpu;
}

}  // namespace standin
