#include <torch/autograd.h>

#include <tessera/dtensor/dispatch/op_observer.h>
#include <tessera/dtensor/fused.h>
#include <tessera/dtensor/registry.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/library.h>
#include <tessera/runtime/support/values.h>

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

/// The gradients of the input and the weight.
detail::TensorPair norm_gradients(Input gradient, Input input, Input weight, double epsilon) {
  static const auto call =
      define("rms_norm_backward",
             "(Tensor grad, Tensor input, Tensor weight, float eps) -> (Tensor, Tensor)",
             kFromTable<&KernelTable::rms_norm_backward, Input, Input, double>,
             Rule("*_,*_,_->*_,_").linear_in("grad"));
  // A kernel has no gradient of its own, so a second derivative needs LibTorch's ops.
  return at::GradMode::is_enabled()
             ? detail::rms_norm_backward_by_ops(gradient, input, weight, epsilon)
             : call(gradient, input, weight, epsilon);
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double epsilon, at::ScalarType dtype) {
    static const auto call =
        define("rms_norm", "(Tensor input, Tensor weight, float eps, ScalarType dtype) -> Tensor",
               kFromTable<&KernelTable::rms_norm, Input, double, at::ScalarType>, Rule("*_,_->*_"));
    context->set_materialize_grads(false);
    context->save_for_backward({input, weight});
    context->saved_data["epsilon"] = epsilon;
    return call(input, weight, epsilon, dtype);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) {
      return variable_list(4);
    }
    const auto saved = context->get_saved_variables();
    const auto [of_input, of_weight] =
        norm_gradients(gradients[0], saved[0], saved[1], context->saved_data["epsilon"].toDouble());
    return {of_input, of_weight, {}, {}};
  }
};

struct AddRmsNorm : torch::autograd::Function<AddRmsNorm> {
  static variable_list forward(AutogradContext* context, const at::Tensor& residual,
                               const at::Tensor& branch, const at::Tensor& weight, double epsilon,
                               at::ScalarType dtype) {
    static const auto call =
        define("add_rms_norm",
               "(Tensor residual, Tensor branch, Tensor weight, float eps, ScalarType dtype) -> "
               "(Tensor, Tensor)",
               kFromTable<&KernelTable::add_rms_norm, Input, Input, double, at::ScalarType>,
               Rule("*_,*_,_->*_,*_"));
    const auto [sum, normed] = call(residual, branch, weight, epsilon, dtype);
    context->set_materialize_grads(false);
    context->save_for_backward({sum, weight});
    context->saved_data["epsilon"] = epsilon;
    context->saved_data["branch_dtype"] = branch.scalar_type();
    return {sum, normed};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto call = define("add_rms_norm_backward",
                                    "(Tensor grad, Tensor of_sum, Tensor sum, Tensor weight, float "
                                    "eps, ScalarType branch_dtype) -> (Tensor, Tensor, Tensor)",
                                    kFromTable<&KernelTable::add_rms_norm_backward, Input, Input,
                                               Input, double, at::ScalarType>,
                                    Rule("*_,*_,*_,_->*_,_,*_"));
    const auto& [of_sum, of_normed] = std::tie(gradients[0], gradients[1]);
    if (!of_normed.defined()) {
      return {of_sum, of_sum, {}, {}, {}};
    }
    const auto saved = context->get_saved_variables();
    const double epsilon = context->saved_data["epsilon"].toDouble();
    if (!of_sum.defined() || at::GradMode::is_enabled()) {
      const auto [through_norm, of_weight] = norm_gradients(of_normed, saved[0], saved[1], epsilon);
      const auto total = of_sum.defined() ? through_norm + of_sum : through_norm;
      return {total, total, of_weight, {}, {}};
    }
    const auto [total, of_weight, narrow] =
        call(of_normed, of_sum, saved[0], saved[1], epsilon,
             context->saved_data["branch_dtype"].toScalarType());
    return {total, narrow.defined() ? narrow : total, of_weight, {}, {}};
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
                            const at::Tensor& cosines, const at::Tensor& sines, bool is_inverse) {
    static const auto call =
        define("rotate", "(Tensor heads, Tensor cosines, Tensor sines, bool inverse) -> Tensor",
               kFromTable<&KernelTable::rotate, Input, Input, bool>,
               Rule("*h_,*_,*_->*h_").linear_in("heads"));
    context->set_materialize_grads(false);
    context->save_for_backward({cosines, sines});
    context->saved_data["is_inverse"] = is_inverse;
    return call(heads, cosines, sines, is_inverse);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) {
      return variable_list(4);
    }
    const auto saved = context->get_saved_variables();
    return {Rotate::apply(gradients[0], saved[0], saved[1],
                          !context->saved_data["is_inverse"].toBool()),
            {},
            {},
            {}};
  }
};

bool has_whole_rows(const at::Tensor& tensor) {
  const auto* state = detail::state_of(tensor);
  return state == nullptr || state->spec->layout.replicated_on(state->spec->marks.storage)
                                 .cuts_of(tensor.dim() - 1)
                                 .empty();
}

/// A GPU's kernels widen their input as they read it, so it needs no copy in the weight's dtype.
bool is_widened_by_kernel(Input input, Input weight) {
  return input.is_cuda() && detail::is_half_precision(input.scalar_type()) &&
         weight.scalar_type() == at::kFloat;
}

/// Over a sharded width, LibTorch's own ops are better, since they exchange only the statistics.
/// A trace gets those too, so that it can tell that the width may be sharded.
bool suits_fused_norm(Input input, Input weight) {
  return detail::op_observer == nullptr && weight.device() == input.device() && input.dim() > 0 &&
         weight.dim() == 1 && weight.size(0) == input.size(-1) && has_whole_rows(input) &&
         has_whole_rows(weight);
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  return detail::kernel_table().rms_norm.has_kernel_for(input.device()) &&
                 input.scalar_type() == weight.scalar_type() && suits_fused_norm(input, weight)
             ? RmsNorm::apply(input, weight, epsilon, input.scalar_type())
             : at::rms_norm(input, weight.sizes(), weight, epsilon);
}

at::Tensor rms_norm_as(const at::Tensor& input, const at::Tensor& weight, double epsilon,
                       at::ScalarType dtype) {
  const bool has_kernel = detail::kernel_table().rms_norm.has_kernel_for(input.device()) &&
                          suits_fused_norm(input, weight);
  if (has_kernel && is_widened_by_kernel(input, weight)) {
    return RmsNorm::apply(input, weight, epsilon, dtype);
  }
  const auto wide = input.to(weight.scalar_type());
  // A kernel's backward would round a gradient that is wider than its input.
  return has_kernel && wide.scalar_type() == at::kFloat && detail::is_half_precision(dtype)
             ? RmsNorm::apply(wide, weight, epsilon, dtype)
             : rms_norm(wide, weight, epsilon).to(dtype);
}

std::pair<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& residual, const at::Tensor& branch,
                                               const at::Tensor& weight, double epsilon,
                                               at::ScalarType dtype) {
  const auto fits_float = [](at::ScalarType type) {
    return type == at::kFloat || detail::is_half_precision(type);
  };
  // The kernel's sum has the residual's dtype.
  const bool keeps_dtype = residual.scalar_type() == at::kFloat
                               ? fits_float(branch.scalar_type())
                               : is_widened_by_kernel(residual, weight) &&
                                     branch.scalar_type() == residual.scalar_type();
  if (detail::kernel_table().add_rms_norm.has_kernel_for(residual.device()) && keeps_dtype &&
      weight.scalar_type() == at::kFloat && fits_float(dtype) &&
      branch.sizes() == residual.sizes() && branch.device() == residual.device() &&
      suits_fused_norm(residual, weight) && has_whole_rows(branch)) {
    const auto results = AddRmsNorm::apply(residual, branch, weight, epsilon, dtype);
    return {results[0], results[1]};
  }
  const auto sum = residual + branch;
  return {sum, rms_norm_as(sum, weight, epsilon, dtype)};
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
  return Rotate::apply(heads, cosines, sines, /*is_inverse=*/false);
}

}  // namespace tessera::fused
