#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <tessera/dtensor/extension.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/optim/blanks.h>
#include <tessera/training/torch_optimizer.h>

namespace tessera::optim {
namespace {

namespace stock = torch::optim;

/// Lists one parameter's state. LibTorch makes it at the first step, but a load needs it before.
struct StateLister {
  template <typename State>
  State& state() const {
    auto& entry = optimizer.state()[parameter.unsafeGetTensorImpl()];
    if (!entry) {
      entry = std::make_unique<State>();
    }
    return static_cast<State&>(*entry);
  }

  void add(const char* kind, at::Tensor& tensor) const {
    const bool may_be_blank = !parameter.requires_grad() &&
                              (parameter.is_cpu() || detail::grid_holding(parameter) != nullptr);
    if (!tensor.defined()) {
      tensor = may_be_blank ? detail::blank_like(parameter) : detail::zeros_laid_out_as(parameter);
    } else if (!detail::follows_layout_of(tensor, parameter)) {
      tensor = detail::laid_out_as(tensor, parameter, "optimizer");
    }
    all[name + "." + kind] = tensor;
  }

  void add(const char* kind, int64_t& count) const {
    all[name + "." + kind] = at::from_blob(&count, {}, at::kLong);
  }

  template <typename State, typename Options>
  void list_adam(const Options& options) const {
    auto& own = state<State>();
    add("step", own.step());
    add("exp_avg", own.exp_avg());
    add("exp_avg_sq", own.exp_avg_sq());
    if (options.amsgrad()) {
      add("max_exp_avg_sq", own.max_exp_avg_sq());
    }
  }

  void list(const stock::AdamOptions& options) const { list_adam<stock::AdamParamState>(options); }
  void list(const stock::AdamWOptions& options) const {
    list_adam<stock::AdamWParamState>(options);
  }

  void list(const stock::SGDOptions& options) const {
    if (options.momentum() != 0) {
      // SGD applies no dampening when it first fills the momentum buffer, so a buffer of zeros made
      // here would change the first step.
      TESSERA_CHECK(options.dampening() == 0,
                    "optim::state_dict: SGD with dampening is not supported.");
      add("momentum_buffer", state<stock::SGDParamState>().momentum_buffer());
    }
  }

  void list(const stock::RMSpropOptions& options) const {
    auto& own = state<stock::RMSpropParamState>();
    add("step", own.step());
    add("square_avg", own.square_avg());
    if (options.momentum() > 0) {
      add("momentum_buffer", own.momentum_buffer());
    }
    if (options.centered()) {
      add("grad_avg", own.grad_avg());
    }
  }

  void list(const stock::AdagradOptions& /*options*/) const {
    auto& own = state<stock::AdagradParamState>();
    add("step", own.step());
    add("sum", own.sum());
  }

  stock::Optimizer& optimizer;
  const at::Tensor& parameter;
  const std::string& name;
  StateDict& all;
};

/// Calls `visit` with the options in their own type, if that is one of these.
template <typename... Known>
bool visit_options(stock::OptimizerOptions& options, const auto& visit) {
  const auto attempt = [&](auto* typed) { return typed != nullptr && (visit(*typed), true); };
  return (attempt(dynamic_cast<Known*>(&options)) || ...);
}

}  // namespace

StateDict state_dict(stock::Optimizer& optimizer, const torch::nn::Module& module) {
  const at::NoGradGuard no_grad;
  std::map<const void*, std::string> names;
  for (const auto& [name, tensor] : detail::distinct_parameters(module)) {
    names[tensor.unsafeGetTensorImpl()] = name;
  }
  StateDict all;
  size_t index = 0;
  for (auto& group : optimizer.param_groups()) {
    const auto list_group = [&](auto& options) {
      all[fmt::format("param_groups.{}.lr", index++)] =
          at::from_blob(&options.lr(), {}, at::kDouble);
      for (const auto& parameter : group.params()) {
        const auto name = names.find(parameter.unsafeGetTensorImpl());
        TESSERA_CHECK(name != names.end(),
                      "optim::state_dict: a parameter of shape {} is not in {}, so it has no name.",
                      parameter.sizes().vec(), module.name());
        StateLister{optimizer, parameter, name->second, all}.list(options);
      }
    };
    const bool is_known =
        visit_options<stock::AdamOptions, stock::AdamWOptions, stock::SGDOptions,
                      stock::RMSpropOptions, stock::AdagradOptions>(group.options(), list_group);
    TESSERA_CHECK(is_known,
                  "optim::state_dict: the optimizer is not Adam, AdamW, SGD, RMSprop or Adagrad.");
  }
  return all;
}

}  // namespace tessera::optim
