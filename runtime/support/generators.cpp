#include <ATen/Context.h>

#include <tessera/runtime/support/generators.h>
#include <tessera/runtime/support/values.h>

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

GeneratorStates GeneratorStates::seeded(c10::Device device, uint64_t seed) {
  generator_of(at::kCPU).set_current_seed(seed);
  if (!device.is_cpu()) {
    generator_of(device).set_current_seed(seed);
  }
  return GeneratorStates(device);
}

bool GeneratorStates::are_present() const {
  const GeneratorStates present(device_);
  return bytes_of(present.on_host_) == bytes_of(on_host_) &&
         (device_.is_cpu() || bytes_of(present.on_device_) == bytes_of(on_device_));
}

void GeneratorStates::restore() const {
  generator_of(at::kCPU).set_state(on_host_);
  if (on_device_.defined()) {
    generator_of(device_).set_state(on_device_);
  }
}

}  // namespace tessera::detail
