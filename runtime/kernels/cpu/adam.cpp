#include <cmath>

#include <ATen/ATen.h>

#include <tessera/runtime/kernels/cpu/elementwise.h>
#include <tessera/runtime/kernels/cpu/kernels.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// Adam is bound by memory. LibTorch's kernel cannot apply clipping's factor without writing every
// gradient back, and this one only reads them.
namespace tessera::detail {
namespace {

void take_roots(Portable /*set*/, Portable::Lanes& values) {
  for (int64_t lane = 0; lane < kLanes<Portable>; ++lane) {
    values[lane] = std::sqrt(values[lane]);
  }
}

#if defined(__x86_64__)
[[gnu::target("avx2,fma")]] void take_roots(Avx2 /*set*/, Avx2::Lanes& values) {
  values = _mm256_sqrt_ps(values);
}

[[gnu::target("avx512f")]] void take_roots(Avx512 /*set*/, Avx512::Lanes& values) {
  values = _mm512_sqrt_ps(values);
}
#endif

/// One tensor's step.
struct AdamUpdate {
  template <typename Set>
  TESSERA_INLINED void operator()(Set /*set*/, int64_t first, int64_t count) const {
    using Lanes = Set::Lanes;
    Lanes parameter{};
    Lanes slope{};
    Lanes average{};
    Lanes square{};
    load(parameter, parameters + first, count);
    load(slope, gradients + first, count);
    load(average, averages + first, count);
    load(square, squares + first, count);
    slope *= factor;
    if (gradient_decay != 0) {
      slope += gradient_decay * parameter;
    }
    average += average_share * (slope - average);
    square *= beta2;
    square += square_share * slope * slope;
    Lanes root = square;
    take_roots(Set(), root);
    const Lanes change = step_size * average / (root * inverse_root_correction + epsilon);
    store(parameters + first, parameter * kept - change, count);
    store(averages + first, average, count);
    store(squares + first, square, count);
  }

  float* parameters;
  const float* gradients;
  float* averages;
  float* squares;
  float factor;
  float gradient_decay;
  /// The share of a parameter that decoupled decay leaves.
  float kept;
  float average_share;
  float beta2;
  float square_share;
  float step_size;
  float inverse_root_correction;
  float epsilon;
};

AdamUpdate adam_update_of(const AdamStep& step, size_t index, float factor) {
  const auto narrow = [](double number) { return static_cast<float>(number); };
  const auto count = step.steps[index].item<double>();
  return {.parameters = step.parameters[index].data_ptr<float>(),
          .gradients = step.gradients[index].const_data_ptr<float>(),
          .averages = step.averages[index].data_ptr<float>(),
          .squares = step.squares[index].data_ptr<float>(),
          .factor = factor,
          .gradient_decay = narrow(step.decouples_decay ? 0 : step.decay),
          .kept = narrow(step.decouples_decay ? 1 - step.rate * step.decay : 1),
          .average_share = narrow(1 - step.beta1),
          .beta2 = narrow(step.beta2),
          .square_share = narrow(1 - step.beta2),
          .step_size = narrow(step.rate / (1 - std::pow(step.beta1, count))),
          .inverse_root_correction = narrow(1 / std::sqrt(1 - std::pow(step.beta2, count))),
          .epsilon = narrow(step.epsilon)};
}

void adam_on_cpu(const AdamStep& step) {
  const float factor = step.gradient_factor.defined() ? step.gradient_factor.item<float>() : 1;
  for (size_t index = 0; index < step.parameters.size(); ++index) {
    for_each_vector_of(step.parameters[index].numel(), adam_update_of(step, index, factor));
    if (index < step.copies.size() && step.copies[index].defined()) {
      step.copies[index].copy_(step.parameters[index]);
    }
  }
}

bool suits_adam_on_cpu(const AdamStep& step) {
  const auto are_plain_floats = [](const Tensors* list) {
    return std::ranges::all_of(*list, [](const at::Tensor& tensor) {
      return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && !tensor.is_neg() &&
             !tensor._is_zerotensor();
    });
  };
  return std::ranges::all_of(
      std::array{&step.parameters, &step.gradients, &step.averages, &step.squares},
      are_plain_floats);
}

/// With the factor, the portable version would count a copy of the gradients that we never make.
void rehearse_adam(const AdamStep& step) {
  auto unscaled = step;
  unscaled.gradient_factor.reset();
  adam_by_ops(unscaled);
}

}  // namespace

void add_cpu_adam(KernelTable& table) {
  if (instructions() != Instructions::Portable) {
    table.adam.add(at::kCPU, {adam_on_cpu, suits_adam_on_cpu, rehearse_adam});
  }
}

}  // namespace tessera::detail
