#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

/// Mixed precision: while it lives, this thread computes matrix products in `dtype`. Parameters
/// stay as they are, and their gradients are cast back before ranks sum them. FSDP gathers in
/// `dtype`. `kFloat` turns it off. Call `backward` after it has ended.
class Autocast {
 public:
  Autocast(c10::Device device, c10::ScalarType dtype);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

  /// The compute type in force, `kFloat` if autocast is off.
  static c10::ScalarType current(c10::Device device);

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  c10::ScalarType previous_;
  detail::ScopedValue<c10::ScalarType> narrow_sums_;
};

}  // namespace tessera
