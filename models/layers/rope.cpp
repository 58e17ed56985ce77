#include <numbers>

#include <ATen/ATen.h>

#include <tessera/dtensor/fused.h>
#include <tessera/models/rope.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {

RopeTable::RopeTable(RopeConfig config, int64_t channels, int64_t max_positions)
    : config_(std::move(config)),
      channels_(channels),
      max_positions_(max_positions),
      longest_(max_positions) {}

at::Tensor RopeTable::operator()(int64_t length, const at::Tensor& position_ids,
                                 at::Device device) {
  if (position_ids.defined()) {
    const auto [lowest, highest] = at::aminmax(position_ids);
    TESSERA_CHECK(lowest.item<int64_t>() >= 0, "position_ids must not be negative.");
    length = highest.item<int64_t>() + 1;
  }
  longest_ = length < max_positions_ ? max_positions_ : std::max(longest_, length);
  const auto angles = at::outer(at::arange(length, at::dtype(at::kFloat).device(device)),
                                detail::send_to(device, frequencies()));
  return at::complex(angles.cos() * amplitude(), angles.sin() * amplitude());
}

double RopeTable::yarn_factor() const {
  const int64_t original = config_.original_max_position_embeddings.value_or(max_positions_);
  return config_.factor.value_or(static_cast<double>(max_positions_) /
                                 static_cast<double>(original));
}

at::Tensor RopeTable::frequencies() const {
  const auto& kind = config_.rope_type;
  const auto channels = static_cast<double>(channels_);
  const double factor = config_.factor.value_or(1);
  const auto context =
      static_cast<double>(config_.original_max_position_embeddings.value_or(max_positions_));
  double theta = config_.rope_theta;
  if (kind == "dynamic") {
    const double stretch = static_cast<double>(longest_) / static_cast<double>(max_positions_);
    theta *= std::pow(factor * stretch - factor + 1, channels / (channels - 2));
  }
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
    // The pair that turns this many times within the original context.
    const auto pair_with = [&](double turns) {
      return channels * std::log(context / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
    };
    const bool rounds = config_.truncate.value_or(true);
    const double fast = pair_with(config_.beta_fast.value_or(32));
    const double slow = pair_with(config_.beta_slow.value_or(1));
    const double low = std::max(rounds ? std::floor(fast) : fast, 0.0);
    const double high = std::min(rounds ? std::ceil(slow) : slow, channels - 1);
    const auto scaled = ((pairs - low) / (high == low ? 0.001 : high - low)).clamp(0, 1);
    return (1 - scaled) * base + scaled * base / yarn_factor();
  }
  return base;
}

double RopeTable::amplitude() const {
  if (config_.rope_type != "yarn") {
    return 1;
  }
  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(yarn_factor(), 1.0));
  };
  const double above = config_.mscale.value_or(0);
  const double below = config_.mscale_all_dim.value_or(0);
  return config_.attention_factor.value_or(above != 0 && below != 0 ? gain(above) / gain(below)
                                                                    : gain(1));
}

Rotation::Rotation(const at::Tensor& table, int64_t length, const at::Tensor& position_ids) {
  const auto turns =
      position_ids.defined() ? table.index({position_ids}) : table.narrow(0, 0, length);
  cosines_ = at::real(turns).contiguous();
  sines_ = at::imag(turns).contiguous();
}

at::Tensor Rotation::operator()(const at::Tensor& heads) const {
  return fused::rotate(heads, cosines_, sines_);
}

}  // namespace tessera::models
