#include <numbers>

#include <ATen/ATen.h>

#include <tessera/dtensor/fused.h>
#include <tessera/models/rope.h>
#include <tessera/runtime/support/device.h>

namespace tessera::models {

int64_t rotary_channels(const RopeConfig& config, int64_t head_size) {
  return static_cast<int64_t>(config.partial_rotary_factor.value_or(1) *
                              static_cast<double>(head_size));
}

Rope::Rope(RopeConfig config, int64_t head_size, int64_t max_positions)
    : config_(std::move(config)),
      channels_(rotary_channels(config_, head_size)),
      max_positions_(max_positions),
      longest_(max_positions) {}

Rotation Rope::operator()(const at::Tensor& positions, const at::Tensor& extents) {
  const bool depends_on_length = config_.rope_type == "dynamic" || config_.rope_type == "longrope";
  const auto rates = depends_on_length
                         ? frequencies_for(extents.defined() ? extents : longest_extent(positions))
                         : frequencies();
  const auto angles =
      positions.to(at::kFloat).unsqueeze(-1) * detail::send_to(positions.device(), rates);
  return {angles.cos() * amplitude(), angles.sin() * amplitude()};
}

at::Tensor Rope::longest_extent(const at::Tensor& positions) {
  const int64_t length =
      positions.dim() == 1 ? positions.size(0) : positions.max().item<int64_t>() + 1;
  longest_ = length < max_positions_ ? max_positions_ : std::max(longest_, length);
  return at::full({1}, config_.rope_type == "dynamic" ? longest_ : length, at::kLong);
}

int64_t Rope::original_length() const {
  return config_.original_max_position_embeddings.value_or(max_positions_);
}

double Rope::stretch() const {
  return config_.factor.value_or(static_cast<double>(max_positions_) /
                                 static_cast<double>(original_length()));
}

at::Tensor Rope::frequencies_for(const at::Tensor& extents) const {
  const auto there = [&](const at::Tensor& values) {
    return detail::send_to(extents.device(), values);
  };
  const auto lengths = extents.unsqueeze(-1);
  if (config_.short_factor && config_.long_factor) {
    const auto divided = [&](const std::vector<double>& factors) {
      return there(frequencies() / at::tensor(factors, at::kDouble).to(at::kFloat));
    };
    return at::where(lengths > original_length(), divided(*config_.long_factor),
                     divided(*config_.short_factor));
  }
  const auto channels = static_cast<double>(channels_);
  const auto excess = lengths.clamp_min(max_positions_).to(at::kDouble) / max_positions_ - 1;
  const auto theta = (excess * stretch() + 1).pow(channels / (channels - 2)) * config_.rope_theta;
  return theta.to(at::kFloat)
      .pow(there(at::arange(channels_ / 2, at::kFloat) * 2 / channels))
      .reciprocal();
}

at::Tensor Rope::frequencies() const {
  const auto& kind = config_.rope_type;
  const auto channels = static_cast<double>(channels_);
  const double factor = config_.factor.value_or(1);
  const auto context = static_cast<double>(original_length());
  const double theta = config_.rope_theta;
  const auto pairs = at::arange(channels_ / 2, at::kFloat);
  auto base = at::pow(theta, pairs * 2 / channels).reciprocal();
  if (kind == "linear") {
    return base / factor;
  }
  if (kind == "llama3") {
    const double low = config_.low_freq_factor.value_or(1);
    const double high = config_.high_freq_factor.value_or(4);
    const auto kept =
        ((base * (context / (2 * std::numbers::pi)) - low) / (high - low)).clamp(0, 1);
    return kept * base + (1 - kept) * base / factor;
  }
  if (kind == "yarn") {
    // The index of the channel pair that makes `turns` full rotations over the original context.
    const auto pair_with = [&](double turns) {
      return channels * std::log(context / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
    };
    const bool rounds = config_.truncate.value_or(true);
    const double fast = pair_with(config_.beta_fast.value_or(32));
    const double slow = pair_with(config_.beta_slow.value_or(1));
    const double low = std::max(rounds ? std::floor(fast) : fast, 0.0);
    const double high = std::min(rounds ? std::ceil(slow) : slow, channels - 1);
    const auto scaled = ((pairs - low) / (high == low ? 0.001 : high - low)).clamp(0, 1);
    return (1 - scaled) * base + scaled * base / stretch();
  }
  return base;
}

double Rope::amplitude() const {
  if (config_.rope_type == "longrope") {
    const double growth = std::log(std::max(stretch(), 1.0)) / std::log(original_length());
    return config_.attention_factor.value_or(std::sqrt(1 + growth));
  }
  if (config_.rope_type != "yarn") {
    return 1;
  }
  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(stretch(), 1.0));
  };
  const double above = config_.mscale.value_or(0);
  const double below = config_.mscale_all_dim.value_or(0);
  return config_.attention_factor.value_or(above != 0 && below != 0 ? gain(above) / gain(below)
                                                                    : gain(1));
}

at::Tensor Rotation::operator()(const at::Tensor& heads) const {
  return fused::rotate(heads, cosines, sines);
}

}  // namespace tessera::models
