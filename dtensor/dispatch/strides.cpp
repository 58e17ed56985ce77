#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include <tessera/dtensor/dispatch/strides.h>

namespace tessera::detail {
namespace {

/// The strides of the first result, if the op can run on meta tensors.
std::optional<Sizes> strides_on_meta(const c10::OperatorHandle& op,
                                     const torch::jit::Stack& arguments) {
  if (op.schema().is_mutable() || !op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    return std::nullopt;
  }
  try {
    return run_on_meta(op, arguments).at(0).strides().vec();
  } catch (const std::exception&) {
    // The op needs values after all, or its arguments are wrong, which the real call will report.
    return std::nullopt;
  }
}

Sizes elementwise_strides(const Tensors& operands) {
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).add_owned_output(at::Tensor());
  for (const auto& operand : operands) {
    config.add_owned_const_input(
        at::detail::empty_strided_meta(operand.sizes(), operand.strides(), at::kFloat));
  }
  return config.build().output().strides().vec();
}

}  // namespace

Tensors run_on_meta(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  const c10::InferenceMode normal(false);
  const at::AutoDispatchBelowADInplaceOrView guard;
  transform_operands(arguments, [](size_t, const at::Tensor& tensor) {
    auto meta =
        at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      meta.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return meta;
  });
  op.callBoxed(&arguments);
  Tensors results;
  for_each_operand(arguments, [&](const at::Tensor& result) { results.push_back(result); });
  return results;
}

std::optional<Sizes> memory_order(const c10::OperatorHandle& op, const Signature& signature,
                                  const BoundCall& call) {
  Tensors operands;
  for_each_operand(call.arguments(), [&](const at::Tensor& tensor) { operands.push_back(tensor); });
  const auto format = call.has("memory_format") ? call["memory_format"].toMemoryFormat()
                                                : at::MemoryFormat::Preserve;
  if (format != at::MemoryFormat::Preserve) {
    return at::empty(operands[0].sizes(), at::device(at::kMeta), format).strides().vec();
  }
  if (signature.size_argument == "size" && call.has("stride")) {
    return call.integers("stride");
  }
  const bool all_contiguous = std::ranges::all_of(
      operands, [](const at::Tensor& operand) { return operand.is_contiguous(); });
  if (!all_contiguous && !signature.composite) {
    if (auto strides = strides_on_meta(op, call.arguments())) {
      return strides;
    }
  }
  if (!signature.keeps_memory_order) {
    return std::nullopt;
  }
  if (signature.is_elementwise && operands.size() > 1) {
    return all_contiguous ? std::nullopt : std::optional(elementwise_strides(operands));
  }
  const auto& first = *std::ranges::max_element(operands, {}, [&](const at::Tensor& operand) {
    return operand.dim() == operands[0].dim() && std::ranges::count(operand.strides(), 0) == 0;
  });
  return first.strides().vec();
}

}  // namespace tessera::detail
