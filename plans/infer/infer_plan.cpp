#include <ostream>
#include <set>

#include <tessera/plans/hooks/module_names.h>
#include <tessera/plans/infer/choice.h>
#include <tessera/plans/infer_plan.h>
#include <tessera/plans/styles.h>
#include <tessera/plans/styles/layer_form.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

// Puts a choice of layouts into styles and patterns, as a person would write them.
namespace tessera {

using namespace detail;

namespace {

std::string source_of(const ShardOptions& options) {
  std::vector<std::string> fields;
  const auto add = [&](const char* name, auto value, auto usual) {
    if (value != usual) {
      fields.push_back(fmt::format(".{} = {}", name, value));
    }
  };
  add("blocks", options.blocks, 1);
  add("unit", options.unit, 1);
  add("balanced", options.balanced, false);
  add("first_block", options.first_block, 1);
  return fmt::format("{{{}}}", fmt::join(fields, ", "));
}

std::string source_of(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    return shard->options == ShardOptions{}
               ? fmt::format("Shard({})", shard->dim)
               : fmt::format("Shard({}, {})", shard->dim, source_of(shard->options));
  }
  return std::holds_alternative<Partial>(placement) ? "Partial()" : "Replicate()";
}

/// A pattern that matches `name` alone.
std::string as_pattern(const std::string& name) {
  std::string pattern;
  for (const char letter : name) {
    pattern += std::string_view("*?[\\").find(letter) != std::string_view::npos ? "\\" : "";
    pattern += letter;
  }
  return pattern;
}

std::string in_units(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return size >= 1e9   ? fmt::format("{:.1f} GB", size / 1e9)
         : size >= 1e6 ? fmt::format("{:.1f} MB", size / 1e6)
                       : fmt::format("{:.1f} kB", size / 1e3);
}

class PlanWriter {
 public:
  PlanWriter(torch::nn::Module& root, const ModuleTrace& trace, const PlanChoice& choice,
             DeviceMesh mesh)
      : mesh_(std::move(mesh)), names_(modules_by_name(root, /*with_aliases=*/true)) {
    for (const auto& [id, weight] : choice.weights) {
      chosen_.emplace(trace.state[id].unsafeGetTensorImpl(), &weight);
    }
    std::set<const torch::nn::Module*> seen;
    for (const auto& [name, module] : modules_by_name(root)) {
      if (!seen.insert(module).second) {
        continue;
      }
      for (const auto& [call, placement] : choice.entrances) {
        if (call->module == module) {
          lines_.push_back(
              {{name, PrepareModuleInput({Partial()}, {placement})},
               module,
               fmt::format("PrepareModuleInput({{Partial()}}, {{{}}})", source_of(placement))});
        }
      }
      add_layer_styles(name, *module);
      add_other_tensors(name, *module);
    }
  }

  /// The entries, with one pattern for each style that repeated blocks share.
  std::vector<std::pair<PlanEntry, std::string>> entries() const {
    std::map<std::string, std::set<const torch::nn::Module*>> unwritten;
    for (const auto& line : lines_) {
      unwritten[line.source].insert(line.module);
    }
    std::vector<std::pair<PlanEntry, std::string>> entries;
    for (auto [entry, module, source] : lines_) {
      if (auto& modules = unwritten[source]; modules.contains(module)) {
        entry.pattern = widest_pattern(entry.pattern, modules);
        modules.erase(module);
        entries.emplace_back(entry, source);
      }
    }
    return entries;
  }

 private:
  struct Line {
    /// Its pattern is the module's name.
    PlanEntry entry;
    const torch::nn::Module* module;
    std::string source;
  };

  const PlanChoice::Weight* chosen_for(const at::Tensor& tensor) const {
    const auto found = chosen_.find(tensor.unsafeGetTensorImpl());
    return found != chosen_.end() ? found->second : nullptr;
  }

  /// Adds the style if it places nothing but what was chosen, and says whether it did.
  template <typename Style>
  bool try_style(const std::string& name, torch::nn::Module& module, std::string source,
                 const ShardOptions& cut, const std::optional<Placement>& output) {
    Style style;
    if (cut != ShardOptions{}) {
      style.shard_options(cut);
      source += fmt::format(".shard_options({})", source_of(cut));
    }
    if (output) {
      style.output_layouts(*output);
      source += fmt::format(".output_layouts({})", source_of(*output));
    }
    ModulePlan trial{module, mesh_};
    style.apply(trial);
    const auto is_chosen = [&](const auto& placed) {
      const auto* chosen = chosen_for(placed.first);
      return chosen != nullptr && chosen->placement == placed.second;
    };
    if (trial.parameters.empty() || !std::ranges::all_of(trial.parameters, is_chosen)) {
      return false;
    }
    for (const auto& [tensor, placement] : trial.parameters) {
      placed_.insert(tensor.unsafeGetTensorImpl());
    }
    lines_.push_back({{name, style}, &module, std::move(source)});
    return true;
  }

  void add_layer_styles(const std::string& name, torch::nn::Module& module) {
    const auto form = form_of_layer(module);
    const bool is_attention = is_multihead_attention(module);
    if (!form && !is_attention && !is_batch_norm(module)) {
      return;
    }
    const auto weight =
        form ? form->weight
             : own_tensor(is_attention ? *module.named_children()["out_proj"] : module, "weight");
    const auto* chosen = chosen_for(weight);
    const auto* shard = chosen != nullptr ? std::get_if<Shard>(&chosen->placement) : nullptr;
    // A tied layer gets a style of its own, but a layer that its parent has placed does not.
    if (shard == nullptr || (placed_.contains(weight.unsafeGetTensorImpl()) &&
                             own_tensor(module, "weight").is_same(weight))) {
      return;
    }
    const auto cut =
        is_attention && shard->options == whole_heads(module) ? ShardOptions{} : shard->options;
    const bool is_plain_layer = form && form->groups == 1;
    const bool is_column = try_style<ColwiseParallel>(
        name, module, "ColwiseParallel()", cut, is_plain_layer ? chosen->sharded : std::nullopt);
    if (is_attention ? is_column : is_plain_layer && !is_column) {
      try_style<RowwiseParallel>(name, module, "RowwiseParallel()", cut, chosen->summed);
    }
  }

  void add_other_tensors(const std::string& name, torch::nn::Module& module) {
    for (const auto& tensors :
         {module.named_parameters(/*recurse=*/false), module.named_buffers(/*recurse=*/false)}) {
      for (const auto& tensor : tensors) {
        const auto* chosen = chosen_for(*tensor);
        if (chosen == nullptr || !placed_.insert(tensor->unsafeGetTensorImpl()).second) {
          continue;
        }
        ShardParameter style(as_pattern(tensor.key()), chosen->placement);
        auto source = fmt::format("ShardParameter({:?}, {})", as_pattern(tensor.key()),
                                  source_of(chosen->placement));
        if (const auto output = chosen->summed ? chosen->summed : chosen->sharded) {
          style.output_layouts(*output);
          source += fmt::format(".output_layouts({})", source_of(*output));
        }
        lines_.push_back({{name, style}, &module, std::move(source)});
      }
    }
  }

  /// `name` with "*" for as many of its indices as leaves it matching none but `modules`. Those
  /// that it matches are taken out.
  std::string widest_pattern(const std::string& name,
                             std::set<const torch::nn::Module*>& modules) const {
    constexpr size_t kMostWildcards = 4;
    const auto parts = split(as_pattern(name), '.');
    std::vector<size_t> indices;
    for (size_t part = 0; part < parts.size() && indices.size() < kMostWildcards; ++part) {
      if (!parts[part].empty() && std::ranges::all_of(parts[part], isdigit)) {
        indices.push_back(part);
      }
    }
    auto best = as_pattern(name);
    std::set<const torch::nn::Module*> most;
    for (unsigned mask = 1; mask < 1U << indices.size(); ++mask) {
      auto wild = parts;
      for (size_t bit = 0; bit < indices.size(); ++bit) {
        wild[indices[bit]] = (mask >> bit & 1U) != 0 ? "*" : parts[indices[bit]];
      }
      const auto pattern = fmt::format("{}", fmt::join(wild, "."));
      std::set<const torch::nn::Module*> matched;
      for (const auto& [other, module] : names_) {
        if (plan_pattern_matches(pattern, other)) {
          matched.insert(module);
        }
      }
      if (matched.size() > std::max<size_t>(most.size(), 1) &&
          std::ranges::includes(modules, matched)) {
        best = pattern;
        most = std::move(matched);
      }
    }
    std::erase_if(modules, [&](const auto* module) { return most.contains(module); });
    return best;
  }

  DeviceMesh mesh_;
  std::vector<std::pair<std::string, torch::nn::Module*>> names_;
  std::map<const void*, const PlanChoice::Weight*> chosen_;
  std::set<const void*> placed_;
  std::vector<Line> lines_;
};

}  // namespace

InferredPlan infer_plan(torch::nn::Module& root, const std::function<void()>& forward,
                        const DeviceMesh& mesh, const InferOptions& options) {
  TESSERA_CHECK(mesh.ndim() == 1,
                "infer_plan: the mesh must have one axis, but is {}. Pass a slice such as "
                "mesh[\"tp\"].",
                mesh.to_string());
  const auto trace = trace_module(root, forward);
  const auto choice = choose_plan(
      trace, mesh.size(),
      options.sequence_parallel.value_or(dynamic_cast<const HasLongSequences*>(&root) != nullptr));
  InferredPlan plan;
  const auto& cost = plan.cost = cost_of_choice(trace, choice, mesh.size());
  plan.source = fmt::format(
      "// For {} ranks, of which each holds {} of the {} of weights at most.\n"
      "// Forward and backward on the example take {} collectives, of {} in all.\n"
      "const ParallelPlan plan{{\n",
      mesh.size(), in_units(cost.rank_weight_bytes), in_units(cost.weight_bytes), cost.collectives,
      in_units(cost.collective_bytes));
  for (const auto& [entry, source] : PlanWriter(root, trace, choice, mesh).entries()) {
    plan.push_back(entry);
    plan.source += fmt::format("    {{{:?}, {}}},\n", entry.pattern, source);
  }
  plan.source += "};\n";
  return plan;
}

std::ostream& operator<<(std::ostream& stream, const InferredPlan& plan) {
  return stream << plan.source;
}

}  // namespace tessera
