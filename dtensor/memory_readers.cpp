#include <ATen/ATen.h>
#include <torch/library.h>

#include <tessera/dtensor/differentiable.h>
#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/distributed_tensor.h>

// LibTorch makes some ops of other ops, above autograd, and yet reads their arguments' memory.
// These kernels take their place.
namespace tessera::detail {
namespace {

constexpr std::string_view kReadingSizes =
    "tensor_split.tensor_indices_or_sections ctc_loss.Tensor lstm.data gru.data rnn_tanh.data "
    "rnn_relu.data _pad_packed_sequence _pack_padded_sequence_backward";

/// Arguments that hold sizes steer the op, so every rank needs them whole.
void with_plain_sizes(const c10::OperatorHandle& op, Stack* stack) {
  const auto& arguments = op.schema().arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    const auto& name = arguments[index].name();
    auto& value = torch::jit::peek(*stack, index, arguments.size());
    if (name.ends_with("_lengths") || name == "batch_sizes" || name.ends_with("_sections")) {
      value = full_tensor(value.toTensor());
    }
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

/// LibTorch takes a short cut through memory when no gradient is needed.
at::Tensor pool_1d(const at::Tensor& self, at::IntArrayRef size, at::IntArrayRef stride,
                   at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  return is_distributed_tensor(self)
             ? std::get<0>(
                   at::max_pool1d_with_indices(self, size, stride, padding, dilation, ceil_mode))
             : at::native::max_pool1d(self, size, stride, padding, dilation, ceil_mode);
}

}  // namespace

void install_memory_readers() {
  for (const auto key :
       {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA, kDispatchKey}) {
    // Never destroyed, so that the kernels stay registered.
    auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    for (const auto& name : split(kReadingSizes)) {
      library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&with_plain_sizes>());
    }
    library->impl("max_pool1d", pool_1d);
  }
}

}  // namespace tessera::detail
