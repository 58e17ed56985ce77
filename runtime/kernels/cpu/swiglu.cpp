#include <ATen/ATen.h>

#include <tessera/runtime/kernels/cpu/elementwise.h>
#include <tessera/runtime/kernels/cpu/exponential.h>
#include <tessera/runtime/kernels/cpu/kernels.h>

// SwiGLU in fp32, in one pass over memory each way.
namespace tessera::detail {
namespace {

template <typename Set>
TESSERA_INLINED inline void take_sigmoids(typename Set::Lanes& sigmoids,
                                          const typename Set::Lanes& gates) {
  sigmoids = -gates;
  exp_in_place<Set>(sigmoids);
  sigmoids = 1 / (1 + sigmoids);
}

at::Tensor swiglu_in_fp32(const at::Tensor& gate, const at::Tensor& up) {
  const Tensors operands{gate.contiguous(), up.contiguous()};
  auto result = at::empty(gate.sizes(), gate.options());
  const auto* gates = operands[0].const_data_ptr<float>();
  const auto* ups = operands[1].const_data_ptr<float>();
  auto* results = result.data_ptr<float>();
  for_each_vector_of(result.numel(),
                     [=]<typename Set>(Set /*set*/, int64_t first, int64_t count) TESSERA_INLINED {
                       typename Set::Lanes gated{};
                       typename Set::Lanes raised{};
                       typename Set::Lanes sigmoid;
                       load(gated, gates + first, count);
                       load(raised, ups + first, count);
                       take_sigmoids<Set>(sigmoid, gated);
                       store(results + first, gated * sigmoid * raised, count);
                     });
  return result;
}

TensorPair swiglu_backward_in_fp32(const at::Tensor& gradient, const at::Tensor& gate,
                                   const at::Tensor& up) {
  const Tensors operands{gradient.contiguous(), gate.contiguous(), up.contiguous()};
  const auto of_gate = at::empty(gate.sizes(), gate.options());
  const auto of_up = at::empty_like(of_gate);
  const auto* slopes = operands[0].const_data_ptr<float>();
  const auto* gates = operands[1].const_data_ptr<float>();
  const auto* ups = operands[2].const_data_ptr<float>();
  auto* of_gates = of_gate.data_ptr<float>();
  auto* of_ups = of_up.data_ptr<float>();
  for_each_vector_of(of_gate.numel(),
                     [=]<typename Set>(Set /*set*/, int64_t first, int64_t count) TESSERA_INLINED {
                       typename Set::Lanes slope{};
                       typename Set::Lanes gated{};
                       typename Set::Lanes raised{};
                       typename Set::Lanes sigmoid;
                       load(slope, slopes + first, count);
                       load(gated, gates + first, count);
                       load(raised, ups + first, count);
                       take_sigmoids<Set>(sigmoid, gated);
                       slope *= sigmoid;
                       store(of_ups + first, slope * gated, count);
                       store(of_gates + first, slope * raised * (1 + gated * (1 - sigmoid)), count);
                     });
  return {of_gate, of_up};
}

template <typename... Others>
bool are_alike_in_fp32(const at::Tensor& first, const Others&... others) {
  const auto suits = [&](const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.sizes() == first.sizes();
  };
  return suits(first) && (suits(others) && ...);
}

}  // namespace

void add_cpu_swiglu(KernelTable& table) {
  if (instructions() != Instructions::Portable) {
    table.swiglu.add(at::kCPU, {swiglu_in_fp32, are_alike_in_fp32<at::Tensor>});
    table.swiglu_backward.add(at::kCPU,
                              {swiglu_backward_in_fp32, are_alike_in_fp32<at::Tensor, at::Tensor>});
  }
}

}  // namespace tessera::detail
