#pragma once

#include <ATen/core/Tensor.h>

#include <tessera/models/config.h>

namespace tessera::models {

/// Makes the rotations of rotary position embeddings. They are computed in fp32 on each call and
/// are no buffer, so neither a cast of the model nor deferred construction can spoil them.
class RopeTable {
 public:
  RopeTable(RopeConfig config, int64_t channels, int64_t max_positions);

  /// A complex table [positions, channels / 2] that covers `length` tokens, or `position_ids`.
  at::Tensor operator()(int64_t length, const at::Tensor& position_ids, at::Device device);

 private:
  at::Tensor frequencies() const;
  double yarn_factor() const;
  double amplitude() const;

  RopeConfig config_;
  int64_t channels_;
  int64_t max_positions_;
  /// For "dynamic": the longest input since the last one that was shorter than `max_positions_`.
  int64_t longest_;
};

/// Rotates channel i of each head together with channel i + channels / 2.
class Rotation {
 public:
  /// `position_ids` is [batch, length], or undefined for 0, 1, ...
  Rotation(const at::Tensor& table, int64_t length, const at::Tensor& position_ids);

  /// `heads` is [batch, length, heads, size]. Channels beyond those of the table pass unchanged.
  at::Tensor operator()(const at::Tensor& heads) const;

 private:
  at::Tensor cosines_;
  at::Tensor sines_;
};

}  // namespace tessera::models
