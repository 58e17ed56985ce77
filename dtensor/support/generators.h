#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/ScopeExit.h>

namespace tessera::detail {

/// The present states of LibTorch's generators for the CPU and for `device`.
class GeneratorStates {
 public:
  explicit GeneratorStates(c10::Device device);

  /// Until the result dies, plain random ops draw from these states. Then the generators go on from
  /// where they were.
  [[nodiscard]] auto replay() const {
    GeneratorStates present(device_);
    restore();
    return c10::make_scope_exit([present = std::move(present)] { present.restore(); });
  }

 private:
  void restore() const;

  c10::Device device_;
  at::Tensor on_host_;
  at::Tensor on_device_;
};

}  // namespace tessera::detail
