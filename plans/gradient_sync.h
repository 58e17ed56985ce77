#pragma once

namespace tessera {

/// While one lives, its thread's backward passes leave parameters' gradients as Partial sums, with
/// no communication. The first backward pass after it reduces the total. Their values are right
/// throughout, but under FSDP each rank holds them at full size.
class NoGradientSync {
 public:
  NoGradientSync();
  ~NoGradientSync();
  NoGradientSync(const NoGradientSync&) = delete;
  NoGradientSync& operator=(const NoGradientSync&) = delete;
};

}  // namespace tessera
