#include <unordered_set>

#include <tessera/dtensor/extension.h>
#include <tessera/pipeline/stage_shares.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/scoped_value.h>
#include <tessera/training/gradients.h>
#include <tessera/training/optim/clipping.h>

namespace tessera {

using namespace detail;

namespace {

constexpr double kInitialScale = 65536;
constexpr int64_t kStepsBeforeGrowth = 2000;

Tensors distinct_with_gradient(Tensors parameters) {
  std::unordered_set<const void*> seen;
  std::erase_if(parameters, [&](const at::Tensor& parameter) {
    return !parameter.grad().defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second;
  });
  return parameters;
}

Tensors distinct_gradients(const Tensors& parameters) {
  auto gradients = distinct_with_gradient(parameters);
  std::ranges::transform(gradients, gradients.begin(),
                         [](const auto& each) { return each.grad(); });
  return gradients;
}

/// The tensors that are on a GPU, by dtype, since a foreach op handles such a list in a few
/// kernels.
std::map<at::ScalarType, Tensors> lists_on_gpu(const Tensors& tensors) {
  std::map<at::ScalarType, Tensors> lists;
  for (const auto& tensor : tensors) {
    if (!tensor.is_cpu()) {
      lists[tensor.scalar_type()].push_back(tensor);
    }
  }
  return lists;
}

at::Tensor sum_of_squares(const Tensors& tensors) {
  Tensors on_host;
  std::ranges::copy_if(tensors, std::back_inserter(on_host), &at::Tensor::is_cpu);
  auto total = kernel_table().sum_of_squares(at::kCPU, on_host);
  for (const auto& [dtype, list] : lists_on_gpu(tensors)) {
    const auto wide = at::elementSize(dtype) < 4 ? std::optional(at::kFloat) : std::nullopt;
    total = total + at::stack(at::_foreach_norm(list, 2, wide)).to(at::kDouble).square().sum();
  }
  return total;
}

/// The values whose squares this rank adds to the sum over the gradient's grid.
at::Tensor share_of(const at::Tensor& gradient) {
  // Replicas have equal values, so each reads only its share of the rows.
  const auto& replicas = replica_group(gradient);
  const auto values = at::atleast_1d(local_values(without_partials(gradient)));
  const int64_t rows = values.size(0);
  return values.slice(0, rows * replicas.index() / replicas.size(),
                      rows * (replicas.index() + 1) / replicas.size());
}

at::Tensor summed_over(Group& group, std::string_view axis, const at::Tensor& share) {
  auto total = share.clone();
  if (group.size() > 1) {
    group.all_reduce({.axis = axis}, {share}, {total})();
  }
  return total;
}

/// `stages` is set if other meshes of that world hold other parameters of the same model.
at::Tensor all_squares(const Tensors& parameters, const std::optional<World>& stages,
                       const std::function<std::optional<bool>(const at::Tensor&)>& is_counted) {
  Tensors plain;
  Tensors of_stage;
  std::map<uint64_t, std::pair<const Grid*, Tensors>> by_grid;
  for (const auto& parameter : distinct_with_gradient(parameters)) {
    const auto& gradient = parameter.grad();
    const auto* holder = grid_holding(gradient);
    if (const auto counted = stages ? is_counted(parameter) : std::nullopt) {
      if (*counted) {
        of_stage.push_back(holder != nullptr ? share_of(gradient) : gradient);
      }
    } else if (holder != nullptr) {
      auto& [grid, shares] = by_grid[holder->id];
      grid = holder;
      shares.push_back(share_of(gradient));
    } else {
      plain.push_back(gradient);
    }
  }
  auto total = sum_of_squares(plain);
  for (const auto& [id, entry] : by_grid) {
    const auto& line = entry.first->line(entry.first->all_axes());
    total = total + summed_over(*line.group, line.name, sum_of_squares(entry.second));
  }
  if (stages) {
    // Every rank's sum must be on the device, wherever its gradients are.
    const auto zero = at::zeros({}, at::dtype(at::kDouble).device(stages->device()));
    total = total + summed_over(everyone_in(*stages), "world", zero + sum_of_squares(of_stage));
  }
  return total;
}

Clipping measure(const Tensors& parameters, double max_norm, const std::optional<World>& stages,
                 const std::function<std::optional<bool>(const at::Tensor&)>& is_counted) {
  TESSERA_CHECK(max_norm > 0, "clip_grad_norm: max_norm must be positive, not {}.", max_norm);
  const at::NoGradGuard no_grad;
  const ScopedValue<std::string_view> op(Recording::op, "clip_grad_norm");
  claim_setting(parameters, max_norm);
  const auto norm = all_squares(parameters, stages, is_counted).sqrt();
  return {norm.to(at::kFloat),
          at::where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp_max(1), 1.0)};
}

at::Tensor clip(const Tensors& parameters, const Clipping& clipping) {
  const at::NoGradGuard no_grad;
  scale_gradients(distinct_gradients(parameters), clipping.factor);
  return clipping.norm;
}

/// The norm is taken over the lists of all ranks together. So every rank must pass the same
/// parameters of the model, or each must pass its whole stage.
void check_lists_go_together(const World& world, const Tensors& parameters) {
  uint64_t names = 0;
  size_t listed = 0;
  size_t in_stage = 0;
  for (const auto& parameter : parameters) {
    if (const auto share = stage_share_of(parameter); share && share->is_in_model) {
      names = mix_bytes(names, share->name);
      listed += parameter.grad().defined() ? 1 : 0;
      if (const auto stage = share->stage.lock(); stage && in_stage == 0) {
        in_stage = distinct_with_gradient(stage->parameters()).size();
      }
    }
  }
  const auto all =
      everyone_in(world).share({static_cast<int64_t>(names), listed >= in_stage ? 1 : 0});
  TESSERA_CHECK(
      std::ranges::all_of(all, [&](const auto& rank) { return rank[0] == all[0][0]; }) ||
          std::ranges::all_of(all, [](const auto& rank) { return rank[1] == 1; }),
      "clip_grad_norm: each stage has passed a part of its parameters, and those may not "
      "belong together. Pass the pipeline, or on every rank the same parameters of the model.");
}

}  // namespace

void detail::scale_gradients(const Tensors& gradients, const at::Tensor& factor) {
  if (factor.is_cpu() && factor.item<double>() == 1) {
    return;
  }
  Tensors shards;
  std::ranges::transform(gradients, std::back_inserter(shards), local_values);
  for (const auto& [dtype, list] : lists_on_gpu(shards)) {
    at::_foreach_mul_(list, dtype == at::kFloat ? factor.to(dtype) : factor);
  }
  if (std::ranges::any_of(shards, &at::Tensor::is_cpu)) {
    const auto number = factor.item<double>();
    for (const auto& shard : shards) {
      if (shard.is_cpu() && number != 1) {
        shard.mul_(number);
      }
    }
  }
  std::ranges::for_each(gradients, mark_written);
}

Clipping detail::measure_clipping(const Pipeline& pipeline, double max_norm) {
  return measure(pipeline.stage().parameters(), max_norm, pipeline.mesh().world(),
                 [&](const at::Tensor& parameter) { return pipeline.is_first_holder(parameter); });
}

at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm) {
  const auto stages = world_of_stages(parameters);
  if (stages) {
    check_lists_go_together(*stages, parameters);
  }
  return clip(parameters, measure(parameters, max_norm, stages, [](const at::Tensor& parameter) {
                const auto share = stage_share_of(parameter);
                return share ? std::optional(share->is_counted) : std::nullopt;
              }));
}

at::Tensor clip_grad_norm(const Pipeline& pipeline, double max_norm) {
  return clip(pipeline.stage().parameters(), measure_clipping(pipeline, max_norm));
}

LossScaler::LossScaler(bool enabled)
    : enabled_(enabled),
      scale_(at::full({}, kInitialScale, at::kDouble)),
      good_steps_(at::zeros({}, at::kLong)) {}

void LossScaler::unscale(const std::vector<at::Tensor>& parameters) const {
  scale_gradients(distinct_gradients(parameters), at::full({}, 1 / scale(), at::kDouble));
}

bool LossScaler::overflowed(double gradient_norm) {
  if (!std::isfinite(gradient_norm) && scale() > 1) {
    scale_.div_(2);
    good_steps_.zero_();
    return true;
  }
  if (enabled_ && good_steps_.add_(1).item<int64_t>() >= kStepsBeforeGrowth) {
    scale_.mul_(2);
    good_steps_.zero_();
  }
  return false;
}

}  // namespace tessera
