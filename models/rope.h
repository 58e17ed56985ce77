#pragma once

#include <ATen/core/Tensor.h>

#include <tessera/models/config.h>

namespace tessera::models {

/// Rotates channel i of each head together with channel i + channels / 2.
struct Rotation {
  /// `heads` is [batch, length, heads, size]. Channels beyond those of the angles pass unchanged.
  at::Tensor operator()(const at::Tensor& heads) const;

  /// [length, channels / 2], or with a batch dim first.
  at::Tensor cosines;
  at::Tensor sines;
};

/// Makes the rotations of rotary position embeddings. They are computed in fp32 on each call and
/// are no buffer, so neither a cast of the model nor deferred construction can spoil them.
class Rope {
 public:
  Rope(RopeConfig config, int64_t head_size, int64_t max_positions);

  /// `positions` is [length] or [batch, length]. Some kinds of scaling depend on the length of the
  /// sequence that a token is in, which `extents` gives in the same shape. Without it, that length
  /// is the largest position plus one.
  Rotation operator()(const at::Tensor& positions, const at::Tensor& extents = {});

 private:
  at::Tensor longest_extent(const at::Tensor& positions);
  at::Tensor frequencies() const;
  at::Tensor frequencies_for(const at::Tensor& extents) const;
  int64_t original_length() const;
  double stretch() const;
  double amplitude() const;

  RopeConfig config_;
  int64_t channels_;
  int64_t max_positions_;
  /// For "dynamic": the longest input since the last one that was shorter than `max_positions_`.
  int64_t longest_;
};

/// The channels of a head that are rotated.
int64_t rotary_channels(const RopeConfig& config, int64_t head_size);

}  // namespace tessera::models
