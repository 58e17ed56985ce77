#pragma once

#include <cstdint>

namespace tessera::detail {

/// Set on a thread whose ops give large tensors a shape and no values.
inline thread_local bool skips_values = false;

/// Counts the bytes of the CPU tensors that are made while it lives. Meters may nest.
/// Under `skips_values`, they are zeros that take no memory until they are written.
class MemoryMeter {
 public:
  MemoryMeter();
  ~MemoryMeter();
  MemoryMeter(const MemoryMeter&) = delete;
  MemoryMeter& operator=(const MemoryMeter&) = delete;

  int64_t now() const { return live_; }
  int64_t peak() const { return peak_; }
  /// How far the count had risen above its lowest when the first backward pass began.
  int64_t forward_growth() const { return growth_; }
  /// Measures `peak` and `forward_growth` anew from now.
  void restart();

 private:
  struct Allocator;

  int64_t generation_ = 0;
  int64_t live_ = 0;
  int64_t peak_ = 0;
  int64_t lowest_ = 0;
  int64_t growth_ = 0;
  bool has_seen_backward_ = false;
};

}  // namespace tessera::detail
