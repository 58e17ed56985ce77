#include <torch/autograd.h>

#include <tessera/dtensor/fused.h>
#include <tessera/dtensor/registry.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/library.h>

namespace tessera::fused {
namespace {

using detail::KernelTable;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Input = const at::Tensor&;

/// The kernel that a fused op registers for every device. It calls the kernel table's entry for the
/// device of its first operand.
template <auto kRow, typename... Rest>
constexpr auto kFromTable = +[](const at::Tensor& first, Rest... rest) {
  return (detail::kernel_table().*kRow)(first.device(), first, rest...);
};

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
               kFromTable<&KernelTable::rms_norm, Input, double>, Rule("*_,_->*_"));
    context->set_materialize_grads(false);
    context->save_for_backward({input, weight});
    context->saved_data["epsilon"] = epsilon;
    return call(input, weight, epsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto call =
        define("rms_norm_backward",
               "(Tensor grad, Tensor input, Tensor weight, float eps) -> (Tensor, Tensor)",
               kFromTable<&KernelTable::rms_norm_backward, Input, Input, double>,
               Rule("*_,*_,_->*_,_").linear_in("grad"));
    if (!gradients[0].defined()) {
      return variable_list(3);
    }
    const auto saved = context->get_saved_variables();
    const auto& [gradient, input, weight] = std::tie(gradients[0], saved[0], saved[1]);
    const double epsilon = context->saved_data["epsilon"].toDouble();
    // A kernel has no gradient of its own, so a second derivative needs LibTorch's ops.
    const auto [of_input, of_weight] =
        at::GradMode::is_enabled()
            ? detail::rms_norm_backward_by_ops(gradient, input, weight, epsilon)
            : call(gradient, input, weight, epsilon);
    return {of_input, of_weight, {}};
  }
};

struct SwiGlu : torch::autograd::Function<SwiGlu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    static const auto call = define("swiglu", "(Tensor gate, Tensor up) -> Tensor",
                                    kFromTable<&KernelTable::swiglu, Input>, Rule::elementwise());
    context->set_materialize_grads(false);
    context->save_for_backward({gate, up});
    return call(gate, up);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto call =
        define("swiglu_backward", "(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
               kFromTable<&KernelTable::swiglu_backward, Input, Input>,
               Rule::elementwise().linear_in("grad"));
    if (!gradients[0].defined()) {
      return variable_list(2);
    }
    const auto saved = context->get_saved_variables();
    const auto& [gradient, gate, up] = std::tie(gradients[0], saved[0], saved[1]);
    const auto [of_gate, of_up] = at::GradMode::is_enabled()
                                      ? detail::swiglu_backward_by_ops(gradient, gate, up)
                                      : call(gradient, gate, up);
    return {of_gate, of_up};
  }
};

struct Rotate : torch::autograd::Function<Rotate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& heads,
                            const at::Tensor& cosines, const at::Tensor& sines) {
    static const auto call = define(
        "rotate", "(Tensor heads, Tensor cosines, Tensor sines) -> Tensor",
        kFromTable<&KernelTable::rotate, Input, Input>, Rule("*h_,*_,*_->*h_").linear_in("heads"));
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
  const bool fuses = detail::kernel_table().rms_norm.has_kernel_for(input.device()) &&
                     weight.device() == input.device() && input.dim() > 0 && weight.dim() == 1 &&
                     weight.size(0) == input.size(-1) &&
                     input.scalar_type() == weight.scalar_type() && has_whole_rows(input) &&
                     has_whole_rows(weight);
  return fuses ? RmsNorm::apply(input, weight, epsilon)
               : at::rms_norm(input, weight.sizes(), weight, epsilon);
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  const bool fuses = detail::kernel_table().swiglu_backward.has_kernel_for(gate.device()) &&
                     gate.dim() > 0 && gate.sizes() == up.sizes() &&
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
