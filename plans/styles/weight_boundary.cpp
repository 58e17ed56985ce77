#include <torch/csrc/autograd/graph_task.h>

#include <tessera/dtensor/torch_hooks/interception.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/hooks/moved_arguments.h>
#include <tessera/plans/styles/weight_boundary.h>
#include <tessera/runtime/support/scoped_value.h>

// Stock holders, functional calls and exported graphs run no hooks. So the ops that use a styled
// weight are intercepted above autograd, and get the boundaries that the hooks would have set.
namespace tessera::detail {
namespace {

struct WeightedOp {
  enum class Kind : uint8_t { Matrices, Linear, Convolution, Lookup };

  const char* name;
  Kind kind;
  /// The place of the first of its two main arguments.
  size_t first = 0;
};

using OpKind = WeightedOp::Kind;

// `linear` and `matmul` come to `mm` in the end, but as a new view of the input for each layer. By
// then, layers with the same input could not be told to share a boundary.
constexpr std::array kWeightedOps{
    WeightedOp{"linear", OpKind::Linear},
    WeightedOp{"matmul", OpKind::Matrices},
    WeightedOp{"mm", OpKind::Matrices},
    WeightedOp{"bmm", OpKind::Matrices},
    WeightedOp{"addmm", OpKind::Matrices, 1},
    WeightedOp{"baddbmm", OpKind::Matrices, 1},
    WeightedOp{"convolution", OpKind::Convolution},
    WeightedOp{"embedding", OpKind::Lookup},
    WeightedOp{"embedding_bag", OpKind::Lookup},
    WeightedOp{"embedding_bag.padding_idx", OpKind::Lookup},
};

enum class WeightRole : uint8_t { None, Whole, Column, Row };

WeightRole role_of_weight(const WeightedOp& op, const BoundCall& call, size_t place,
                          const DeviceMesh& mesh) {
  const auto& weight = call.arguments()[place].toTensor();
  const auto& spec = *state_of(weight)->spec;
  const bool is_first = place == op.first;
  const bool is_in_place = op.kind == OpKind::Matrices || is_first == (op.kind == OpKind::Lookup);
  if (!is_in_place || weight.dim() < 2 || spec.grid().id != grid_of(mesh).id ||
      (op.kind == OpKind::Convolution && call["groups"].toInt() != 1)) {
    return WeightRole::None;
  }
  // Two dims of the weight take part in the op. Any that come before those are a batch.
  const int64_t batch_dims = op.kind == OpKind::Matrices ? weight.dim() - 2 : 0;
  const bool sums_second = op.kind == OpKind::Linear || (op.kind == OpKind::Matrices && is_first) ||
                           (op.kind == OpKind::Convolution && !call.flag("transposed"));
  for (size_t axis = 0; axis < spec.layout.axes.size(); ++axis) {
    const auto& state = spec.layout.axes[axis];
    if (has_axis(mask_of(mesh) & ~spec.marks.storage, axis) && state.is_cut()) {
      const int64_t dim = state.dim - batch_dims;
      if (dim != 0 && dim != 1) {
        return WeightRole::None;
      }
      return (dim == 1) == sums_second ? WeightRole::Row : WeightRole::Column;
    }
  }
  return op.kind == OpKind::Lookup ? WeightRole::None : WeightRole::Whole;
}

/// A style's placement is meant for its module's result, which may have more dims than the op's.
std::optional<Placement> if_it_fits(const std::optional<Placement>& placement,
                                    const at::Tensor& result) {
  const auto* shard = placement ? std::get_if<Shard>(&*placement) : nullptr;
  const bool is_outside =
      shard != nullptr && (shard->dim >= result.dim() || shard->dim < -result.dim());
  return is_outside ? std::nullopt : placement;
}

Tensors run_between_boundaries(const BoundCall& call, size_t input_place, WeightRole role,
                               const WeightBoundary& boundary) {
  // The op does not write to its input, and nothing else has seen its result.
  const ScopedValue copies(MovedArguments::may_copy, true);
  const ScopedValue inside(is_between_boundaries, true);
  auto arguments = call.arguments();
  if (const auto input = arguments[input_place].toTensor(); role != WeightRole::Row) {
    arguments[input_place] =
        input.is_floating_point() ? pin_shared(input, boundary.mesh, &boundary) : input;
  } else {
    forget_shared_boundary();
    arguments[input_place] = input.requires_grad() ? pin_layout(input, boundary.mesh) : input;
  }
  auto results = BoundCall(call.op(), arguments).run();
  auto& result = results.at(0);
  if (role != WeightRole::Whole) {
    result = pin_layout(result, boundary.mesh,
                        role == WeightRole::Row
                            ? if_it_fits(boundary.summed, result).value_or(Replicate())
                            : if_it_fits(boundary.sharded, result));
    // A stock Linear goes on to add its bias in place, so the next layer needs a boundary again.
    set_pinned_axes(result, 0);
  }
  return results;
}

Tensors with_weight_boundaries(const WeightedOp& op, const BoundCall& call) {
  // A recomputation runs during backward too, but records a graph.
  if (is_between_boundaries ||
      (!at::GradMode::is_enabled() && torch::autograd::get_current_graph_task_id() != -1)) {
    return {};
  }
  for (const auto& [place, other] :
       {std::pair(op.first + 1, op.first), std::pair(op.first, op.first + 1)}) {
    auto* weight = state_of(call.arguments()[place].toTensor());
    const auto* input = state_of(call.arguments()[other].toTensor());
    if (weight == nullptr || !weight->boundary() ||
        (input != nullptr && input->spec->marks.is_weight)) {
      continue;
    }
    const auto boundary = weight->boundary();
    if (const auto role = role_of_weight(op, call, place, boundary->mesh);
        role != WeightRole::None) {
      return run_between_boundaries(call, other, role, *boundary);
    }
  }
  return {};
}

}  // namespace

void set_weight_boundary(const at::Tensor& parameter, WeightBoundary boundary) {
  const auto* state = state_of(parameter);
  if (state == nullptr || !state->parameter || boundary.mesh.size() == 1) {
    return;
  }
  [[maybe_unused]] static const bool installed = [] {
    for (const auto& op : kWeightedOps) {
      intercept_first(op.name,
                      [&op](const BoundCall& call) { return with_weight_boundaries(op, call); });
    }
    return true;
  }();
  auto& present = state->parameter->boundary;
  if (present && present->mesh == boundary.mesh) {
    boundary.summed = boundary.summed ? boundary.summed : present->summed;
    boundary.sharded = boundary.sharded ? boundary.sharded : present->sharded;
  }
  present = std::make_shared<const WeightBoundary>(std::move(boundary));
}

}  // namespace tessera::detail
