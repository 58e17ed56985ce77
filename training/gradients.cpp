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

/// Rows are summed in double, since one long sum in fp32 loses digits.
at::Tensor sum_of_squares(const at::Tensor& values) {
  const auto dtype = values.element_size() < 4 ? std::optional(at::kFloat) : std::nullopt;
  return at::linalg_vector_norm(at::atleast_1d(values), 2, -1, false, dtype)
      .to(at::kDouble)
      .square()
      .sum();
}

void multiply(const std::vector<at::Tensor>& gradients, const at::Tensor& factor) {
  if (factor.is_cpu() && factor.item<double>() == 1) {
    return;
  }
  for (const auto& gradient : gradients) {
    const auto values = local_values(gradient);
    values.mul_(values.is_cpu() ? factor.cpu() : factor);
    mark_written(gradient);
  }
}

/// This rank's part of the sum of squares over the gradient's grid.
at::Tensor share_of_squares(const at::Tensor& gradient) {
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
  return sum_of_squares(values.slice(0, rows * replicas.index() / replicas.size(),
                                     rows * (replicas.index() + 1) / replicas.size()));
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
    auto total = at::zeros({}, at::kDouble);
    std::map<uint64_t, std::pair<const Grid*, at::Tensor>> by_grid;
    for (const auto& gradient : distinct_gradients(parameters)) {
      const auto* state = state_of(gradient);
      if (state == nullptr) {
        total = total + sum_of_squares(gradient);
        continue;
      }
      auto& [grid, sum] = by_grid[state->spec->grid().id];
      sum = grid != nullptr ? sum + share_of_squares(gradient) : share_of_squares(gradient);
      grid = &state->spec->grid();
    }
    for (const auto& [id, entry] : by_grid) {
      const auto& line = entry.first->line(entry.first->all_axes());
      total = total + summed_over(*line.group, line.name, entry.second);
    }
    return total;
  });
}

at::Tensor clip_grad_norm(const Pipeline& pipeline, double max_norm) {
  const auto parameters = pipeline.stage().parameters();
  const auto& world = pipeline.mesh().world();
  return clip_by(parameters, max_norm, [&] {
    auto share = at::zeros({}, at::dtype(at::kDouble).device(world.device()));
    for (const auto& parameter : parameters) {
      if (parameter.grad().defined() && pipeline.is_first_holder(parameter)) {
        share += share_of_squares(parameter.grad());
      }
    }
    return summed_over(everyone_in(world), "world", share);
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
