#include <unordered_set>

#include <tessera/dtensor/comm/recording.h>
#include <tessera/dtensor/comm/world_state.h>
#include <tessera/dtensor/differentiable.h>
#include <tessera/dtensor/io/shards.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/scoped_value.h>
#include <tessera/training/gradients.h>

namespace tessera {

using namespace detail;

namespace {

constexpr double kInitialScale = 65536;
constexpr int64_t kStepsBeforeGrowth = 2000;

std::vector<at::Tensor> distinct_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> gradients;
  std::unordered_set<const void*> seen;
  for (const auto& parameter : parameters) {
    if (parameter.grad().defined() && seen.insert(parameter.unsafeGetTensorImpl()).second) {
      gradients.push_back(parameter.grad());
    }
  }
  return gradients;
}

/// For each dtype, the tensors on the GPU. It takes such a list in a few kernels.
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
  const auto sum_dtype = [](at::ScalarType dtype) {
    return at::elementSize(dtype) < 4 ? std::optional(at::kFloat) : std::nullopt;
  };
  const auto total_of = [](const at::Tensor& norms) {
    return norms.to(at::kDouble).square().sum();
  };
  // On the host, one long sum in fp32 would lose digits, so rows are summed in double.
  Tensors rows{at::zeros({1})};
  for (const auto& values : tensors) {
    if (values.is_cpu()) {
      rows.push_back(at::linalg_vector_norm(at::atleast_1d(values), 2, -1, false,
                                            sum_dtype(values.scalar_type()))
                         .flatten());
    }
  }
  auto total = total_of(at::cat(rows));
  for (const auto& [dtype, list] : lists_on_gpu(tensors)) {
    total = total + total_of(at::stack(at::_foreach_norm(list, 2, sum_dtype(dtype))));
  }
  return total;
}

void multiply(const Tensors& gradients, const at::Tensor& factor) {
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

/// The values whose squares this rank adds to the sum over the gradient's grid.
at::Tensor share_of(const at::Tensor& gradient) {
  const auto& spec = *state_of(gradient)->spec;
  const auto& grid = spec.grid();
  const bool is_partial = spec.layout.axes_where(&AxisState::is_partial) != 0;
  const auto whole =
      is_partial ? moved_to(gradient, make_spec(spec.mesh, spec.layout.reduced())) : gradient;
  // Replicas have equal values, so each reads only its share of the rows.
  const auto& replicas =
      *grid.line(grid.all_axes() & ~spec.layout.axes_where(&AxisState::is_cut)).group;
  const auto values = at::atleast_1d(local_values(whole));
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

at::Tensor clip_by(const std::vector<at::Tensor>& parameters, double max_norm,
                   const std::function<at::Tensor()>& all_squares) {
  TESSERA_CHECK(max_norm > 0, "clip_grad_norm: max_norm must be positive, not {}.", max_norm);
  const at::NoGradGuard no_grad;
  const ScopedValue<std::string_view> op(Recording::op, "clip_grad_norm");
  const auto norm = all_squares().sqrt();
  multiply(distinct_gradients(parameters),
           at::where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp_max(1), 1.0));
  return norm.to(at::kFloat);
}

}  // namespace

at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm) {
  return clip_by(parameters, max_norm, [&] {
    Tensors plain;
    std::map<uint64_t, std::pair<const Grid*, Tensors>> by_grid;
    for (const auto& gradient : distinct_gradients(parameters)) {
      if (const auto* state = state_of(gradient)) {
        auto& [grid, shares] = by_grid[state->spec->grid().id];
        grid = &state->spec->grid();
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
    return total;
  });
}

at::Tensor clip_grad_norm(const Pipeline& pipeline, double max_norm) {
  const auto parameters = pipeline.stage().parameters();
  const auto& world = pipeline.mesh().world();
  return clip_by(parameters, max_norm, [&] {
    Tensors shares;
    for (const auto& parameter : parameters) {
      if (parameter.grad().defined() && pipeline.is_first_holder(parameter)) {
        shares.push_back(share_of(parameter.grad()));
      }
    }
    // Every rank's sum must be on the device, wherever its gradients are.
    const auto zero = at::zeros({}, at::dtype(at::kDouble).device(world.device()));
    return summed_over(everyone_in(world), "world", zero + sum_of_squares(shares));
  });
}

LossScaler::LossScaler(bool enabled)
    : enabled_(enabled),
      scale_(at::full({}, kInitialScale, at::kDouble)),
      good_steps_(at::zeros({}, at::kLong)) {}

void LossScaler::unscale(const std::vector<at::Tensor>& parameters) const {
  multiply(distinct_gradients(parameters), at::full({}, 1 / scale(), at::kDouble));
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
