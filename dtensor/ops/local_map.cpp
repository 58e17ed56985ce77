#include <tessera/dtensor/dispatch/local_code.h>
#include <tessera/dtensor/local_map.h>
#include <tessera/dtensor/ops/captured_gradients.h>
#include <tessera/dtensor/ops/join_parts.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/generators.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

using namespace detail;

namespace {

constexpr std::string_view kLocalMap = "local_map";

/// The axes of the grid along which these placements are other than Replicate.
AxisMask spread_axes(const DeviceMesh& mesh, const Placements& placements) {
  AxisMask axes = 0;
  const auto& state = MeshState::of(mesh);
  for (size_t index = 0; index < std::min(placements.size(), state.axes.size()); ++index) {
    for (const size_t axis : state.axes[index].parts) {
      const bool is_spread =
          !std::holds_alternative<Replicate>(placements[index]) && state.grid->sizes[axis] > 1;
      axes |= is_spread ? axis_bit(axis) : 0;
    }
  }
  return axes;
}

/// A replicated input's gradient is a sum over the ranks along `diverging`.
SpecPtr gradient_spec(const Spec& spec, AxisMask diverging) {
  auto layout = spec.layout.reduced();
  for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
    if (has_axis(diverging, axis) && spec.layout.axes[axis].is_replicated()) {
      layout.axes[axis] = AxisState::partial();
    }
  }
  return make_spec(spec.mesh, std::move(layout));
}

/// The inputs as the function sees them.
class LentParts {
 public:
  void add(const at::Tensor& input, const SpecPtr& spec, AxisMask diverging) {
    // A tensor that is given twice stays one tensor.
    for (size_t index = 0; index < loans.size(); ++index) {
      if (loans[index].original.is_same(input) &&
          state_of(loans[index].moved)->spec->layout == spec->layout) {
        tensors.push_back(lent_[index]);
        return;
      }
    }
    const auto& loan = loans.emplace_back(input, relayout(input, spec, ~AxisMask{0}, kLocalMap));
    tensors.push_back(lent_.emplace_back(local_view(loan.moved, gradient_spec(*spec, diverging))));
    values_.push_back(values_in_copy(loans.size() - 1));
  }

  /// For each loan, whether this rank has written to it.
  Sizes written() const {
    Sizes flags;
    for (size_t index = 0; index < loans.size(); ++index) {
      flags.push_back(loans[index].was_written() || values_in_copy(index) != values_[index] ? 1
                                                                                            : 0);
    }
    return flags;
  }

  Tensors tensors;
  std::vector<Loan> loans;

 private:
  /// A hash of the input's values if it is a copy on the CPU, and otherwise 0. A kernel may write
  /// through a raw pointer, which only the values show.
  uint64_t values_in_copy(size_t index) const {
    return lent_[index].is_cpu() && !loans[index].shares_memory() ? fingerprint(lent_[index]) : 0;
  }

  Tensors lent_;
  std::vector<uint64_t> values_;
};

/// Ranks agree on which inputs were written, since one whose part is empty may have left it alone.
void pass_on_writes(const LentParts& parts, int64_t captured, const DeviceMesh& mesh) {
  const ScopedValue op(Recording::op, kLocalMap);
  auto own = parts.written();
  own.push_back(captured);
  const auto all = grid_of(mesh).line(grid_of(mesh).all_axes()).group->share(own);
  TESSERA_CHECK(
      std::ranges::all_of(all, [&](const Sizes& other) { return other.back() == captured; }),
      "local_map: the function's use of captured tensors that require a gradient differs by rank. "
      "Use each on every rank, even where the parts are empty.");
  for (size_t index = 0; index < parts.loans.size(); ++index) {
    const bool is_written =
        std::ranges::any_of(all, [&](const Sizes& other) { return other[index] != 0; });
    if (is_written) {
      claim_replicas(*state_of(parts.loans[index].moved), kLocalMap);
    }
    parts.loans[index].pass_on(is_written);
  }
}

}  // namespace

Tensors local_map(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                  const DeviceMesh& mesh, const std::vector<Placements>& input_placements,
                  const std::vector<Placements>& output_placements) {
  TESSERA_CHECK(inputs.size() == input_placements.size(),
                "local_map: there are {} inputs, but placements for {}.", inputs.size(),
                input_placements.size());
  AxisMask diverging = 0;
  for (const auto& placements : output_placements) {
    diverging |= spread_axes(mesh, placements);
  }
  LentParts parts;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const auto whole = replicated_layout(mesh, inputs[index].sizes());
    parts.add(inputs[index],
              make_spec(mesh, place(whole, mesh, input_placements[index], kLocalMap)), diverging);
  }
  const LocalGraph graph(mesh, diverging);
  const GeneratorStates generators(mesh.world().device());
  auto results = [&] {
    const ScopedValue local_code(is_in_local_code, true);
    return function(parts.tensors);
  }();
  TESSERA_CHECK(
      diverging == 0 || generators.are_present(),
      "local_map: the function draws random values, and every rank would draw the same for "
      "its part. Draw them outside, as with rand_like of an input, and pass them in.");
  TESSERA_CHECK(results.size() == output_placements.size(),
                "local_map: the function returned {} results, but there are placements for {}.",
                results.size(), output_placements.size());
  for (auto& result : results) {
    TESSERA_CHECK(result.defined(), "local_map: the function returned an undefined tensor.");
    // A shard aliases its input on some meshes only. Copy a result that aliases one, so that the
    // program behaves the same on every mesh.
    const bool is_part = std::ranges::any_of(
        parts.tensors, [&](const at::Tensor& part) { return part.is_alias_of(result); });
    result = is_part ? result.clone() : full_tensor(result).alias();
  }
  pass_on_writes(parts, graph.sum_captured_gradients(results, parts.loans), mesh);
  for (size_t index = 0; index < results.size(); ++index) {
    const auto& placements = output_placements[index];
    // Every rank gets the whole gradient of a replicated result, and the inputs' gradients are
    // summed over the ranks. So divide it among them, or it would count once for each rank.
    const AxisMask averaged = diverging & ~spread_axes(mesh, placements);
    results[index] = join_parts(results[index], mesh, placements, {.check = false}, averaged);
  }
  return results;
}

}  // namespace tessera
