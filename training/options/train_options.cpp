#include <cmath>
#include <numbers>

#include <tessera/models/exported/language_model.h>
#include <tessera/training/train_options.h>

namespace tessera {
namespace {

constexpr double kRateForNewWeights = 1e-3;

}  // namespace

double default_learning_rate(const std::filesystem::path& model) {
  return detail::has_weights(model) || detail::is_exported(model) ? 2e-5 : kRateForNewWeights;
}

double LearningRateSchedule::at(int64_t step, int64_t last_step) const {
  const double top = peak.value_or(kRateForNewWeights);
  if (step <= warmup) {
    return top * static_cast<double>(step) / static_cast<double>(warmup);
  }
  const double done =
      static_cast<double>(step - 1 - warmup) / static_cast<double>(last_step - warmup);
  if (decay == Decay::Cosine) {
    return floor + (top - floor) * (1 + std::cos(std::numbers::pi * done)) / 2;
  }
  return decay == Decay::Linear ? floor + (top - floor) * (1 - done) : top;
}

}  // namespace tessera
