#include <ATen/ATen.h>

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/torch_hooks/kernels.h>
#include <tessera/dtensor/torch_hooks/without_cudnn.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/library.h>
#include <tessera/runtime/support/scoped_value.h>
#include <tessera/runtime/support/text.h>

// Some of LibTorch's composite ops read their arguments' memory directly, and a distributed tensor
// has none. These kernels replace them, and gather those arguments or avoid the read.
namespace tessera::detail {
namespace {

constexpr std::string_view kReadingMemory =
    "tensor_split.tensor_indices_or_sections ctc_loss.Tensor lstm.data gru.data rnn_tanh.data "
    "rnn_relu.data _pad_packed_sequence _pack_padded_sequence_backward quantile quantile.scalar "
    "nanquantile nanquantile.scalar quantile.out quantile.scalar_out nanquantile.out "
    "nanquantile.scalar_out stft stft.center istft";

/// Most of these ops read only the arguments that hold sizes.
bool is_read(const c10::FunctionSchema& schema, const std::string& argument) {
  return schema.name().ends_with("quantile") || schema.name().ends_with("stft") ||
         argument == "batch_sizes" || argument.ends_with("_lengths") ||
         argument.ends_with("_sections");
}

void gather_what_is_read(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto& arguments = schema.arguments();
  // A distributed `out=` is filled afterwards, from a plain one.
  const auto out = arguments.back().is_out() ? stack->back().toTensor() : at::Tensor();
  if (is_distributed_tensor(out)) {
    stack->back() = at::empty({0}, out.options());
  }
  for (size_t index = 0; index < arguments.size(); ++index) {
    auto& value = torch::jit::peek(*stack, index, arguments.size());
    const auto* state = value.isTensor() ? state_of(value.toTensor()) : nullptr;
    if (state != nullptr && is_read(schema, arguments[index].name())) {
      const ScopedValue<std::string_view> name(
          Recording::op, std::string_view(schema.name()).substr(std::strlen("aten::")));
      if (!state->spec->layout.is_replicated()) {
        refuse_if_strict([&] { return fmt::format("to gather {}", state->spec->to_string()); });
      }
      value = full_tensor(value.toTensor());
    }
  }
  decompose_without_cudnn(op, stack);
  if (is_distributed_tensor(out)) {
    assign_out(schema.name(), out, std::exchange(stack->back(), out).toTensor());
  }
}

/// LibTorch's `max_pool1d` reads memory directly when no gradient is needed, so distributed tensors
/// take the variant with indices.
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
    auto& library = lasting_library(torch::Library::IMPL, "aten", key);
    for (const auto& name : split(kReadingMemory)) {
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&gather_what_is_read>());
    }
    library.impl("max_pool1d", pool_1d);
  }
  // These must avoid cuDNN below autograd too. Above it, their interceptors see to that.
  auto& library = lasting_library(torch::Library::IMPL, "aten", kDispatchKey);
  for (const auto& name : split("batch_norm lstm.input gru.input rnn_tanh.input rnn_relu.input")) {
    library.impl(name.c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&decompose_without_cudnn>());
  }
}

}  // namespace tessera::detail
