#include <tessera/dtensor/extension.h>
#include <tessera/pipeline/stage_shares.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/name_pattern.h>
#include <tessera/runtime/support/scoped_value.h>
#include <tessera/runtime/support/tensors.h>
#include <tessera/runtime/support/values.h>
#include <tessera/training/optim/blanks.h>
#include <tessera/training/optim/clipping.h>
#include <tessera/training/optimizers.h>

namespace tessera::optim {

using namespace detail;

Optimizer::Optimizer(const torch::nn::Module& module, double learning_rate, double weight_decay)
    : learning_rate(learning_rate), weight_decay_(weight_decay) {
  TESSERA_CHECK(learning_rate >= 0, "the learning rate must not be negative, but is {}.",
                learning_rate);
  for (const auto& [name, tensor] : distinct_parameters(module)) {
    slots_.push_back({.name = name, .parameter = tensor, .weight_decay = weight_decay});
  }
}

void Optimizer::add_group(const ParameterGroup& group) {
  TESSERA_CHECK(group.lr_scale >= 0 && group.weight_decay.value_or(0) >= 0,
                "add_group: the rate's scale and the decay must not be negative.");
  const bool is_stage = slots_.empty() || stage_share_of(slots_[0].parameter).has_value();
  std::vector<Slot*> members;
  for (const auto& pattern : group.patterns) {
    const size_t before = members.size();
    for (auto& slot : slots_) {
      if (matches_within(pattern, slot.name)) {
        members.push_back(&slot);
      }
    }
    TESSERA_CHECK(is_stage || members.size() > before, "add_group: \"{}\" matches no parameter.",
                  pattern);
  }
  for (auto* slot : members) {
    slot->lr_scale = group.lr_scale;
    slot->weight_decay = group.weight_decay.value_or(weight_decay_);
  }
}

void Optimizer::prepare(Slot& slot) const {
  const auto model = update_model_of(slot.parameter);
  for (const auto& kind : state_kinds(slot)) {
    auto& tensor = slot.state[kind];
    if (kind == "step") {
      const auto device = is_offloaded(slot.parameter) ? at::kCPU : slot.parameter.device();
      tensor = tensor.defined() ? tensor.to(device)
                                : at::zeros({}, at::dtype(at::kFloat).device(device));
    } else if (tensor.defined()) {
      tensor = laid_out_as(tensor, model, "optimizer");
    } else {
      // `zeros_like` would make a deferred parameter draw values that a checkpoint may replace.
      tensor = zeros_laid_out_as(model);
    }
  }
}

void Optimizer::prepare_blank(Slot& slot) const {
  for (const auto& kind : state_kinds(slot)) {
    const auto model = kind == "step" ? at::empty({}, at::kFloat) : slot.parameter;
    // An earlier state_dict may still be written to, so its tensors stay while they fit.
    if (auto& tensor = slot.state[kind]; !tensor.defined() || !follows_layout_of(tensor, model)) {
      tensor = blank_like(model);
    }
  }
}

void Optimizer::step() {
  step_with({});
}

void Optimizer::step_with(const StepExtras& extras) {
  const at::NoGradGuard no_grad;
  std::vector<Slot*> active;
  Tensors parameters;
  Tensors updated;
  for (auto& slot : slots_) {
    parameters.push_back(slot.parameter);
    if (slot.parameter.grad().defined()) {
      prepare(slot);
      slot.gradient =
          laid_out_as(slot.parameter.grad(), update_model_of(slot.parameter), "optimizer");
      updated.push_back(slot.parameter);
      active.push_back(&slot);
    }
  }
  {
    const ScopedValue<std::string_view> op(Recording::op, "the optimizer's step");
    claim_setting(parameters, learning_rate);
  }
  if (extras.gradient_factor.defined() || extras.copies != nullptr) {
    update_with(active, extras);
  } else {
    update(active);
  }
  exchange_updates(updated);
  for (auto* slot : active) {
    slot->gradient.reset();
    mark_written(slot->parameter);
  }
  if (extras.copies != nullptr) {
    extras.copies->finish_writing();
  }
}

void Optimizer::update_with(const std::vector<Slot*>& slots, const StepExtras& extras) {
  if (extras.gradient_factor.defined()) {
    Tensors gradients;
    std::ranges::transform(slots, std::back_inserter(gradients), &Slot::gradient);
    scale_gradients(gradients, extras.gradient_factor);
  }
  update(slots);
}

void Optimizer::zero_grad() {
  for (auto& slot : slots_) {
    slot.parameter.mutable_grad().reset();
  }
}

StateDict Optimizer::state_dict() {
  const at::NoGradGuard no_grad;
  StateDict all;
  for (auto& slot : slots_) {
    const bool has_values =
        std::ranges::any_of(slot.state, [](const auto& entry) { return !is_blank(entry.second); });
    if (slot.parameter.requires_grad() || has_values) {
      prepare(slot);
    } else {
      prepare_blank(slot);
    }
    for (const auto& [kind, tensor] : slot.state) {
      all[slot.name + "." + kind] = tensor;
    }
  }
  return all;
}

Adam::Adam(const torch::nn::Module& module, const AdamOptions& options, bool decouples_decay)
    : Optimizer(module, options.lr, options.weight_decay),
      options_(options),
      decouples_decay_(decouples_decay) {
  TESSERA_CHECK(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1,
                "Adam: the betas must be in [0, 1), but are {} and {}.", options.beta1,
                options.beta2);
}

std::vector<std::string> Adam::state_kinds(const Slot& /*slot*/) const {
  return {"exp_avg", "exp_avg_sq", "step"};
}

void Adam::update(const std::vector<Slot*>& slots) {
  Adam::update_with(slots, {});
}

void Adam::update_with(const std::vector<Slot*>& slots, const StepExtras& extras) {
  const auto& factor = extras.gradient_factor;
  // Only our own kernels, which are for fp32, take the factor at no cost.
  if (factor.defined() && !std::ranges::all_of(slots, [](const Slot* slot) {
        const auto& parameter = slot->parameter;
        return (parameter.is_cuda() || kernel_table().adam.has_kernel_for(parameter.device())) &&
               !is_offloaded(parameter) && parameter.scalar_type() == at::kFloat;
      })) {
    Optimizer::update_with(slots, extras);
    return;
  }
  // One call of the kernel takes one dtype, device, rate and decay.
  std::map<std::tuple<at::ScalarType, bool, double, double>, AdamStep> batches;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_copies;
  for (auto* slot : slots) {
    const auto shard = values_to_update(slot->parameter);
    // CUDA's kernel demands equal strides even of empty tensors, which have nothing to update.
    if (shard.numel() == 0) {
      slot->state["step"].add_(1);
      continue;
    }
    // The fused kernel reads all its tensors as flat memory, so they must be dense and have the
    // same strides. Any other is copied.
    const auto pattern = shard.is_non_overlapping_and_dense() ? shard : at::empty_like(shard);
    const auto in_step = [&](const at::Tensor& tensor, bool is_written) {
      auto values = local_values(tensor);
      if (lies_as(values, pattern.strides())) {
        return values;
      }
      auto copy = at::empty_like(pattern).copy_(values);
      if (is_written) {
        written_copies.emplace_back(values, copy);
      }
      return copy;
    };
    auto& lists =
        batches[{shard.scalar_type(), shard.is_cpu(), rate_of(*slot), slot->weight_decay}];
    lists.parameters.push_back(in_step(shard, true));
    lists.gradients.push_back(in_step(slot->gradient, false));
    lists.averages.push_back(in_step(slot->state["exp_avg"], true));
    lists.squares.push_back(in_step(slot->state["exp_avg_sq"], true));
    lists.steps.push_back(slot->state["step"]);
    lists.copies.push_back(extras.copies != nullptr ? extras.copies->start_writing(slot->parameter)
                                                    : at::Tensor());
  }
  for (auto& [key, lists] : batches) {
    const auto& [dtype, is_on_host, rate, decay] = key;
    at::_foreach_add_(lists.steps, 1);
    const auto device = lists.parameters[0].device();
    lists.gradient_factor = factor.defined() ? send_to(device, factor.to(at::kFloat)) : factor;
    lists.rate = rate;
    lists.beta1 = options_.beta1;
    lists.beta2 = options_.beta2;
    lists.epsilon = options_.eps;
    lists.decay = decay;
    lists.decouples_decay = decouples_decay_;
    kernel_table().adam(device, lists);
  }
  for (const auto& [values, copy] : written_copies) {
    values.copy_(copy);
  }
}

SGD::SGD(const torch::nn::Module& module, const SgdOptions& options)
    : Optimizer(module, options.lr, options.weight_decay), options_(options) {}

std::vector<std::string> SGD::state_kinds(const Slot& /*slot*/) const {
  return options_.momentum != 0 ? std::vector<std::string>{"momentum"} : std::vector<std::string>{};
}

void SGD::update(const std::vector<Slot*>& slots) {
  for (auto* slot : slots) {
    const auto parameter = values_to_update(slot->parameter);
    auto change = local_values(slot->gradient);
    if (slot->weight_decay != 0) {
      change = change.add(parameter, slot->weight_decay);
    }
    if (options_.momentum != 0) {
      change = local_values(slot->state["momentum"]).mul_(options_.momentum).add_(change);
    }
    parameter.sub_(change, rate_of(*slot));
  }
}

}  // namespace tessera::optim
