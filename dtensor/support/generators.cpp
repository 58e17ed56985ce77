#include <ATen/Context.h>

#include <tessera/dtensor/support/generators.h>

namespace tessera::detail {
namespace {

at::Generator generator_of(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

}  // namespace

GeneratorStates::GeneratorStates(c10::Device device)
    : device_(device),
      on_host_(generator_of(at::kCPU).get_state()),
      on_device_(device.is_cpu() ? at::Tensor() : generator_of(device).get_state()) {}

void GeneratorStates::restore() const {
  generator_of(at::kCPU).set_state(on_host_);
  if (on_device_.defined()) {
    generator_of(device_).set_state(on_device_);
  }
}

}  // namespace tessera::detail
