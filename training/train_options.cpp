#include <cmath>
#include <numbers>

#include <tessera/training/train_options.h>

namespace tessera {

double LearningRateSchedule::at(int64_t step, int64_t last_step) const {
  if (step <= warmup) {
    return peak * static_cast<double>(step) / static_cast<double>(warmup);
  }
  const double done =
      static_cast<double>(step - 1 - warmup) / static_cast<double>(last_step - warmup);
  if (decay == Decay::Cosine) {
    return peak * (1 + std::cos(std::numbers::pi * done)) / 2;
  }
  return decay == Decay::Linear ? peak * (1 - done) : peak;
}

}  // namespace tessera
