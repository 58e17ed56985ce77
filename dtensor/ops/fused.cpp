#include <torch/autograd.h>

#include <tessera/dtensor/fused.h>
#include <tessera/dtensor/registry.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/kernels/cpu/fused.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/library.h>
#include <tessera/runtime/support/values.h>

namespace tessera::fused {
namespace {

using detail::widened;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor swiglu_anywhere(const at::Tensor& gate, const at::Tensor& up) {
  return at::silu(gate).mul_(up);
}

at::Tensor rotate_anywhere(const at::Tensor& heads, const at::Tensor& cosines,
                           const at::Tensor& sines) {
  if (heads.is_cpu() && cosines.is_cpu() && sines.is_cpu()) {
    return detail::rotate_on_cpu(heads, cosines, sines);
  }
  const int64_t pairs = cosines.size(-1);
  const auto parts = heads.split_with_sizes({pairs, pairs, heads.size(-1) - 2 * pairs}, -1);
  const auto cosine = cosines.unsqueeze(-2);
  const auto sine = sines.unsqueeze(-2);
  return at::cat(
             {parts[0] * cosine - parts[1] * sine, parts[1] * cosine + parts[0] * sine, parts[2]},
             -1)
      .to(heads.scalar_type());
}

/// Defines an op with its rule, and returns a function that calls it below autograd. This happens
/// on first use, since a static library's initialisers may be left out of a program.
template <typename Kernel>
auto define(const std::string& name, const char* arguments, Kernel* kernel, const Rule& rule) {
  auto& library = detail::lasting_library(torch::Library::FRAGMENT, "tessera");
  library.def((name + arguments).c_str());
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name.c_str(), torch::dispatch(key, kernel));
  }
  register_rule("tessera::" + name, rule);
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow(("tessera::" + name).c_str(), "")
                      .typed<Kernel>();
  return [op](const auto&... values) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return op.call(values...);
  };
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double epsilon) {
    static const auto call =
        define("rms_norm", "(Tensor input, Tensor weight, float eps) -> Tensor",
               detail::rms_norm_on_cpu, Rule("*_,_->*_"));
    context->set_materialize_grads(false);
    context->save_for_backward({input, weight});
    context->saved_data["epsilon"] = epsilon;
    return call(input, weight, epsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto call =
        define("rms_norm_backward",
               "(Tensor grad, Tensor input, Tensor weight, float eps) -> (Tensor, Tensor)",
               detail::rms_norm_backward_on_cpu, Rule("*_,*_,_->*_,_").linear_in("grad"));
    if (!gradients[0].defined()) {
      return variable_list(3);
    }
    const auto saved = context->get_saved_variables();
    const auto& [gradient, input, weight] = std::tie(gradients[0], saved[0], saved[1]);
    const double epsilon = context->saved_data["epsilon"].toDouble();
    if (!at::GradMode::is_enabled()) {
      const auto [of_input, of_weight] = call(gradient, input, weight, epsilon);
      return {of_input, of_weight, {}};
    }
    const auto scale = (widened(input).square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt();
    const auto normalized = input * scale;
    const auto weighted = widened(gradient) * weight;
    return {scale * (weighted - normalized * (weighted * normalized).mean(-1, /*keepdim=*/true)),
            (gradient * normalized).sum_to_size(weight.sizes()),
            {}};
  }
};

struct SwiGlu : torch::autograd::Function<SwiGlu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    static const auto call = define("swiglu", "(Tensor gate, Tensor up) -> Tensor", swiglu_anywhere,
                                    Rule::elementwise());
    context->set_materialize_grads(false);
    context->save_for_backward({gate, up});
    return call(gate, up);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto call =
        define("swiglu_backward", "(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
               detail::swiglu_backward_on_cpu, Rule::elementwise().linear_in("grad"));
    if (!gradients[0].defined()) {
      return variable_list(2);
    }
    const auto saved = context->get_saved_variables();
    const auto& [gradient, gate, up] = std::tie(gradients[0], saved[0], saved[1]);
    if (!at::GradMode::is_enabled()) {
      const auto [of_gate, of_up] = call(gradient, gate, up);
      return {of_gate, of_up};
    }
    const auto sigmoid = widened(gate).sigmoid();
    const auto common = gradient * sigmoid;
    return {common * up * (1 + gate * (1 - sigmoid)), common * gate};
  }
};

struct Rotate : torch::autograd::Function<Rotate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& heads,
                            const at::Tensor& cosines, const at::Tensor& sines) {
    static const auto call =
        define("rotate", "(Tensor heads, Tensor cosines, Tensor sines) -> Tensor", rotate_anywhere,
               Rule("*h_,*_,*_->*h_").linear_in("heads"));
    context->set_materialize_grads(false);
    context->save_for_backward({cosines, sines});
    return call(heads, cosines, sines);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) {
      return variable_list(3);
    }
    const auto saved = context->get_saved_variables();
    return {Rotate::apply(gradients[0], saved[0], -saved[1]), {}, {}};
  }
};

bool has_whole_rows(const at::Tensor& tensor) {
  const auto* state = detail::state_of(tensor);
  return state == nullptr || state->spec->layout.replicated_on(state->spec->marks.storage)
                                 .cuts_of(tensor.dim() - 1)
                                 .empty();
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  // Over a sharded width, LibTorch's own ops exchange only the statistics.
  const bool fuses = input.is_cpu() && weight.is_cpu() && input.dim() > 0 && weight.dim() == 1 &&
                     weight.size(0) == input.size(-1) &&
                     input.scalar_type() == weight.scalar_type() && has_whole_rows(input) &&
                     has_whole_rows(weight);
  return fuses ? RmsNorm::apply(input, weight, epsilon)
               : at::rms_norm(input, weight.sizes(), weight, epsilon);
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  const bool fuses = gate.is_cpu() && gate.dim() > 0 && gate.sizes() == up.sizes() &&
                     gate.scalar_type() == up.scalar_type();
  return fuses ? SwiGlu::apply(gate, up) : at::silu(gate) * up;
}

at::Tensor rotate(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines) {
  TESSERA_CHECK(
      heads.dim() == 4 && cosines.sizes() == sines.sizes() &&
          (cosines.dim() == 2 ||
           (cosines.dim() == 3 && (cosines.size(0) == 1 || cosines.size(0) == heads.size(0)))) &&
          cosines.size(-2) == heads.size(1) && cosines.size(-1) > 0 &&
          2 * cosines.size(-1) <= heads.size(3),
      "rotate: angles of shapes {} and {} do not fit heads of shape {}.", cosines.sizes().vec(),
      sines.sizes().vec(), heads.sizes().vec());
  return Rotate::apply(heads, cosines, sines);
}

}  // namespace tessera::fused
