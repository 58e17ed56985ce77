// The ops that only CUDA has, or that differ there, with its shapes and its demands on strides.

#include <cfloat>
#include <numeric>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include <tessera/runtime/support/library.h>

#include "simulated_gpu/simulation.h"

namespace tessera::simulated_gpu {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

/// The fused attention kernels load 16 bytes at a time.
bool starts_aligned(const at::Tensor& tensor) {
  return tensor.storage_offset() * tensor.element_size() % 16 == 0;
}

/// A choice that reaches each of CUDA's kernels, where CUDA could take it.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const OptionalTensor& mask, double dropout, bool /*is_causal*/,
                         std::optional<double> /*scale*/, bool /*enable_gqa*/) {
  const auto is_usual = [&](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.numel() > 0 && tensor.stride(3) == 1 &&
           tensor.size(0) == query.size(0) && tensor.size(3) == query.size(3) &&
           starts_aligned(tensor);
  };
  auto choice = at::SDPBackend::math;
  if (is_usual(query) && is_usual(key) && is_usual(value) && dropout == 0 &&
      !(mask && mask->requires_grad())) {
    if (query.scalar_type() == at::kBFloat16) {
      choice = at::SDPBackend::cudnn_attention;
    } else if (query.scalar_type() == at::kHalf && !mask) {
      choice = at::SDPBackend::flash_attention;
    } else if (query.scalar_type() != at::kDouble && query.size(1) == key.size(1)) {
      choice = at::SDPBackend::efficient_attention;
    }
  }
  return static_cast<int64_t>(choice);
}

/// The named arguments of a call to any of the attention ops.
struct Attention {
  Attention(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const auto& schema = op.schema();
    auto values = torch::jit::pop(stack, schema.arguments().size());
    for (size_t index = 0; index < values.size(); ++index) {
      arguments[schema.arguments()[index].name()] = std::move(values[index]);
    }
    is_efficient = schema.name().find("efficient") != std::string::npos;
    is_cudnn = schema.name().find("cudnn") != std::string::npos;
    if (const auto bias = arguments["attn_bias"]; bias.isTensor() && bias.toTensor().defined()) {
      mask = bias.toTensor();
      TORCH_CHECK(!is_efficient || (mask->stride(3) == 1 && mask->stride(2) % 4 == 0),
                  "attn_bias is not aligned: its strides are ", mask->strides());
    }
    for (const char* name : {"query", "key", "value"}) {
      TORCH_CHECK(tensor(name).numel() > 0 && tensor(name).stride(3) == 1, name,
                  " is empty, or its last dim has gaps.");
      TORCH_CHECK(starts_aligned(tensor(name)), name, " is not correctly aligned.");
    }
  }

  at::Tensor tensor(const char* name) const { return arguments.at(name).toTensor(); }
  bool is_causal() const { return arguments.at("is_causal").toBool(); }
  std::optional<double> scale() const { return arguments.at("scale").toOptional<double>(); }

  DeviceOp counted;
  std::map<std::string, c10::IValue> arguments;
  OptionalTensor mask;
  bool is_efficient;
  bool is_cudnn;
};

void attend(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Attention call(op, *stack);
  const auto query = call.tensor("query");
  const auto key = call.tensor("key");
  const auto [output, sums] = at::_scaled_dot_product_flash_attention_for_cpu(
      query, key, call.tensor("value"), 0, call.is_causal(), call.mask, call.scale());
  const auto seed = at::empty({}, query.options().dtype(at::kLong));
  const at::Tensor none;
  if (call.is_efficient) {
    const int64_t length = query.size(2);
    const bool keeps_sums = call.arguments.at("compute_log_sumexp").toBool();
    const auto padded = at::constant_pad_nd(sums, {0, (32 - length % 32) % 32});
    torch::jit::push(*stack, output.transpose(1, 2).contiguous().transpose(1, 2),
                     padded.slice(2, 0, keeps_sums ? INT64_MAX : 0).clone(),
                     at::empty({}, at::kLong), at::empty({}, at::kLong));
  } else if (call.is_cudnn) {
    torch::jit::push(*stack, output, sums.unsqueeze(3).contiguous(), none, none, query.size(2),
                     key.size(2), seed, seed.clone(), none);
  } else {
    torch::jit::push(*stack, output, sums.contiguous(), none, none, query.size(2), key.size(2),
                     seed.new_empty({2}, at::kUInt64), seed.new_empty({}, at::kUInt64),
                     query.new_empty({0}));
  }
}

void attend_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Attention call(op, *stack);
  const auto query = call.tensor("query");
  TORCH_CHECK(call.tensor("logsumexp").is_contiguous(), "logsumexp must be contiguous.");
  // CUDA does not check this, and gives wrong gradients.
  TORCH_CHECK(!call.is_efficient || call.tensor("out").transpose(1, 2).is_contiguous(),
              "out must lie in memory as [batch, length, heads, size].");
  // The CPU's kernel has the positions outside the heads in memory.
  const auto sums = call.tensor("logsumexp").flatten(2).narrow(2, 0, query.size(2));
  const auto [of_query, of_key, of_value] =
      at::_scaled_dot_product_flash_attention_for_cpu_backward(
          call.tensor(call.is_efficient ? "grad_out_" : "grad_out"), query, call.tensor("key"),
          call.tensor("value"), call.tensor("out"),
          sums.transpose(1, 2).contiguous().transpose(1, 2), 0, call.is_causal(), call.mask,
          call.scale());
  torch::jit::push(*stack, of_query, of_key, of_value);
  if (call.is_efficient) {
    stack->emplace_back(at::Tensor());
  }
}

std::vector<int64_t> last_dims(at::IntArrayRef shape) {
  std::vector<int64_t> dims(shape.size());
  std::iota(dims.begin(), dims.end(), -std::ssize(shape));
  return dims;
}

at::Tensor weighted(const at::Tensor& values, const OptionalTensor& weight) {
  return weight && weight->defined() ? values * *weight : values;
}

std::tuple<at::Tensor, at::Tensor> rms_norm(const at::Tensor& input, at::IntArrayRef shape,
                                            const OptionalTensor& weight,
                                            std::optional<double> epsilon) {
  const auto wide = input.to(at::toOpMathType(input.scalar_type())).contiguous();
  const double smallest = wide.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  const auto scale =
      (wide.square().mean(last_dims(shape), /*keepdim=*/true) + epsilon.value_or(smallest)).rsqrt();
  return {weighted(wide * scale, weight).to(input.scalar_type()), scale};
}

std::tuple<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor& gradient,
                                                     const at::Tensor& input, at::IntArrayRef shape,
                                                     const at::Tensor& scale,
                                                     const OptionalTensor& weight,
                                                     std::array<bool, 2> is_wanted) {
  const auto normalized = input * scale;
  const auto inner = weighted(gradient.to(scale.scalar_type()), weight);
  const auto along = (inner * normalized).mean(last_dims(shape), /*keepdim=*/true);
  const auto finished = [&](bool wanted, const at::Tensor& result) {
    return wanted ? result.to(input.scalar_type()).contiguous() : at::Tensor();
  };
  return {finished(is_wanted[0], scale * (inner - normalized * along)),
          finished(is_wanted[1], (gradient * normalized).sum_to_size(shape))};
}

/// The second result is a buffer, which CUDA leaves empty.
std::tuple<at::Tensor, at::Tensor> log_sigmoid(const at::Tensor& input) {
  return {input.clamp_max(0) - (-input.abs()).exp().log1p(), input.new_empty({0})};
}

at::Tensor log_sigmoid_backward(const at::Tensor& gradient, const at::Tensor& input,
                                const at::Tensor& /*buffer*/) {
  return gradient * (-input).sigmoid();
}

}  // namespace

void install_cuda_kernels() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  auto& library = detail::lasting_library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA);
  for (const std::string kind : {"flash", "efficient", "cudnn"}) {
    const auto name = "_scaled_dot_product_" + kind + "_attention";
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&attend>());
    library.impl((name + "_backward").c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&attend_backward>());
  }
  library.impl("log_sigmoid_forward", log_sigmoid);
  library.impl("log_sigmoid_backward", log_sigmoid_backward);
  library.impl("_fused_rms_norm", rms_norm);
  library.impl("_fused_rms_norm_backward", rms_norm_backward);
}

}  // namespace tessera::simulated_gpu
