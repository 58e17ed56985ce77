#include <ATen/OpMathType.h>
#include <fmt/ranges.h>
#include <torch/nn/modules/linear.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/plans/hooks/gradient_hook.h>
#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/hooks/module_names.h>
#include <tessera/plans/lora.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/name_pattern.h>

namespace tessera {

using namespace detail;

namespace {

/// One of an adapter's two matrices. It is no Linear, so that it gets no adapter of its own.
struct LoraFactor final : torch::nn::Module {
  LoraFactor(at::Tensor values, const LoraOptions& options)
      : Module("LoraFactor"),
        weight(register_parameter("weight", std::move(values))),
        options(options) {}

  at::Tensor weight;
  LoraOptions options;
};

double lora_scale(const LoraOptions& options) {
  const auto rank = static_cast<double>(options.rank);
  return options.alpha.value_or(2 * rank) / (options.use_rslora ? std::sqrt(rank) : rank);
}

using NamedLayers = std::vector<std::pair<std::string, torch::nn::LinearImpl*>>;

/// False for a layer that uses another module's weight, as a tied head does.
bool owns_weight(const torch::nn::LinearImpl& layer) {
  return layer.named_parameters(/*recurse=*/false).contains("weight");
}

/// A tied weight has only its owner's name, so a pattern for the other layer matches nothing.
void refuse_tied_layer(const torch::nn::Module& root, const std::string& pattern) {
  for (const auto& [name, module] : modules_by_name(root)) {
    const auto* layer = module->as<torch::nn::Linear>();
    if (layer != nullptr && !owns_weight(*layer) && matches_within(pattern, name + ".weight")) {
      for (const auto& parameter : root.named_parameters()) {
        TESSERA_CHECK(!parameter->is_same(layer->weight),
                      "freeze: the weight of {} is tied to {}. Name that one, which freezes both.",
                      name, parameter.key());
      }
    }
  }
}

NamedLayers layers_to_adapt(torch::nn::Module& root, const std::vector<std::string>& patterns) {
  NamedLayers layers;
  std::set<std::string> unmatched(patterns.begin(), patterns.end());
  std::set<std::string> choices;
  for (const auto& [name, module] : modules_by_name(root)) {
    auto* layer = module->as<torch::nn::Linear>();
    if (layer != nullptr && owns_weight(*layer)) {
      choices.insert(name.substr(name.rfind('.') + 1));
    }
    const auto names_it = [&](const std::string& pattern) {
      return layer != nullptr && matches_within(pattern, name);
    };
    if (std::ranges::none_of(patterns, names_it) ||
        std::ranges::count(layers, layer, &NamedLayers::value_type::second) > 0) {
      continue;
    }
    std::erase_if(unmatched, names_it);
    TESSERA_CHECK(!layer->named_children().contains("lora_A"),
                  "add_lora: {} has an adapter already.", name);
    TESSERA_CHECK(
        owns_weight(*layer),
        "add_lora: the weight of {} is tied to another module's, so its adapter could not "
        "be merged.",
        name);
    TESSERA_CHECK(!is_distributed_tensor(layer->weight) || !hooks_of(*layer),
                  "add_lora: {} has been parallelized. Add adapters before any plan.", name);
    layers.emplace_back(name, layer);
  }
  TESSERA_CHECK(!patterns.empty() && unmatched.empty(),
                "add_lora: \"{}\" matches no Linear of {}. Choose the targets (--lora-targets) "
                "among {}.",
                unmatched.empty() ? "" : *unmatched.begin(), root.name(), fmt::join(choices, ", "));
  return layers;
}

void adapt(torch::nn::LinearImpl& layer, const LoraOptions& options) {
  const at::NoGradGuard no_grad;
  // An adapter is trained in fp32 at least, whatever its frozen layer is stored in.
  const auto like = layer.weight.options().dtype(at::toOpMathType(layer.weight.scalar_type()));
  const int64_t inputs = layer.weight.size(1);
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  const auto down = layer.register_module(
      "lora_A", std::make_shared<LoraFactor>(
                    at::empty({options.rank, inputs}, like).uniform_(-bound, bound), options));
  const auto up = layer.register_module(
      "lora_B", std::make_shared<LoraFactor>(
                    at::empty({layer.weight.size(0), options.rank}, like).zero_(), options));
  down->train(layer.is_training());
  register_forward_wrapper(layer, [=](const ForwardCall& call, Tensors arguments) {
    const auto input = at::dropout(arguments.at(0), options.dropout, down->is_training());
    const auto narrow = at::linear(input.to(down->weight.scalar_type()), down->weight);
    const auto update = at::linear(narrow * lora_scale(options), up->weight);
    // The layer runs last, since a recomputation stops once it has what backward needs.
    auto results = call.run(std::move(arguments));
    results.at(0) = results.at(0) + update.to(results.at(0).scalar_type());
    return results;
  });
}

/// A frozen layer gets no gradient that would show that its hook was skipped, so the first gradient
/// of any adapter checks them all.
void watch_for_skipped_adapters(const NamedLayers& layers) {
  using Unchecked = std::vector<std::pair<std::string, std::weak_ptr<torch::nn::Module>>>;
  const auto unchecked = std::make_shared<Unchecked>();
  for (const auto& [name, layer] : layers) {
    unchecked->emplace_back(name, layer->weak_from_this());
    before_each_gradient(adapters_of(*layer)[0].b, [unchecked](const at::Tensor& /*gradient*/) {
      for (const auto& [name, weak] : *unchecked) {
        const auto layer = weak.lock();
        const auto factor = layer ? adapters_of(*layer)[0].b : at::Tensor();
        const bool is_elsewhere =
            is_distributed_tensor(factor) && !DistributedTensor(factor).mesh().contains_this_rank();
        TESSERA_CHECK(
            !layer || is_elsewhere || !factor.requires_grad() || hooks_of(*layer)->has_run,
            "add_lora: the adapter of {} has never run. Hold the layer as a "
            "tessera::nn::Linear, and call it through that holder.",
            name);
      }
      unchecked->clear();
    });
  }
}

}  // namespace

void add_lora(torch::nn::Module& root, const std::vector<std::string>& patterns,
              const LoraOptions& options) {
  TESSERA_CHECK(options.rank > 0, "add_lora: the rank must be positive, not {}.", options.rank);
  TESSERA_CHECK(options.dropout >= 0 && options.dropout < 1,
                "add_lora: the dropout must be in [0, 1), not {}.", options.dropout);
  const auto layers = layers_to_adapt(root, patterns);
  for (const auto& [name, module] : modules_by_name(root)) {
    if (dynamic_cast<const LoraFactor*>(module) == nullptr) {
      for (const auto& parameter : module->parameters(/*recurse=*/false)) {
        parameter.requires_grad_(false);
      }
    }
  }
  for (const auto& [name, layer] : layers) {
    adapt(*layer, options);
  }
  watch_for_skipped_adapters(layers);
}

void freeze(torch::nn::Module& root, const std::vector<std::string>& patterns) {
  std::vector<at::Tensor> chosen;
  for (const auto& pattern : patterns) {
    const size_t before = chosen.size();
    for (const auto& parameter : root.named_parameters()) {
      if (matches_within(pattern, parameter.key())) {
        chosen.push_back(*parameter);
      }
    }
    if (chosen.size() == before) {
      refuse_tied_layer(root, pattern);
    }
    TESSERA_CHECK(chosen.size() > before, "freeze: \"{}\" matches no parameter of {}.", pattern,
                  root.name());
  }
  for (const auto& parameter : chosen) {
    parameter.requires_grad_(false);
  }
}

at::Tensor Adapter::update(const at::Tensor& whole_a, const at::Tensor& whole_b) const {
  return whole_b.mm(whole_a) * lora_scale(options);
}

std::vector<Adapter> adapters_of(const torch::nn::Module& root) {
  std::vector<Adapter> adapters;
  for (const auto& [name, module] : modules_by_name(root)) {
    const auto children = module->named_children();
    const auto factor = [&](const char* child) {
      return children.contains(child) ? dynamic_cast<const LoraFactor*>(children[child].get())
                                      : nullptr;
    };
    if (const auto* down = factor("lora_A")) {
      adapters.push_back({name, down->weight, factor("lora_B")->weight, down->options});
    }
  }
  return adapters;
}

}  // namespace tessera
