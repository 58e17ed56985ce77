#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/ScopeExit.h>

namespace tessera::detail {

/// The present states of LibTorch's generators for the CPU and for `device`.
class GeneratorStates {
 public:
  explicit GeneratorStates(c10::Device device);

  /// When the result dies, the generators go back to where they are now.
  [[nodiscard]] static auto keep(c10::Device device) {
    return c10::make_scope_exit([present = GeneratorStates(device)] { present.restore(); });
  }

  /// Until the result dies, plain random ops draw from these states.
  [[nodiscard]] auto replay() const {
    auto kept = keep(device_);
    restore();
    return kept;
  }

  /// Gives the generators of `device` a seed, and returns their states then.
  static GeneratorStates seeded(c10::Device device, uint64_t seed);
  /// Whether the generators are still in these states, so that nothing has been drawn since.
  bool are_present() const;

 private:
  void restore() const;

  c10::Device device_;
  at::Tensor on_host_;
  at::Tensor on_device_;
};

}  // namespace tessera::detail
