#include <tessera/dtensor/differentiable.h>
#include <tessera/dtensor/join_parts.h>
#include <tessera/dtensor/local_map.h>
#include <tessera/dtensor/support/error.h>

namespace tessera {

using namespace detail;

namespace {

bool is_replicate(const Placement& placement) {
  return std::holds_alternative<Replicate>(placement);
}

}  // namespace

Tensors local_map(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                  const DeviceMesh& mesh, const std::vector<Placements>& input_placements,
                  const std::vector<Placements>& output_placements) {
  TESSERA_CHECK(inputs.size() == input_placements.size(),
                "local_map: there are {} inputs, but placements for {}.", inputs.size(),
                input_placements.size());
  std::vector<bool> diverges(mesh.ndim());
  for (const auto& placements : output_placements) {
    for (size_t axis = 0; axis < std::min(placements.size(), diverges.size()); ++axis) {
      diverges[axis] = diverges[axis] || !is_replicate(placements[axis]);
    }
  }
  Tensors parts;
  for (size_t index = 0; index < inputs.size(); ++index) {
    auto placements = input_placements[index];
    const auto whole = replicated_layout(mesh, inputs[index].sizes());
    const auto spec = make_spec(mesh, place(whole, mesh, placements, "local_map"));
    for (size_t axis = 0; axis < placements.size(); ++axis) {
      if (diverges[axis] && is_replicate(placements[axis])) {
        placements[axis] = Partial();
      } else if (std::holds_alternative<Partial>(placements[axis])) {
        placements[axis] = Replicate();
      }
    }
    parts.push_back(unwrap_shard(relayout(inputs[index], spec, ~AxisMask{0}, "local_map"),
                                 make_spec(mesh, place(whole, mesh, placements, "local_map"))));
  }
  auto results = function(parts);
  TESSERA_CHECK(results.size() == output_placements.size(),
                "local_map: the function returned {} results, but there are placements for {}.",
                results.size(), output_placements.size());
  for (size_t index = 0; index < results.size(); ++index) {
    const auto& placements = output_placements[index];
    // Every rank sends back a replicated result's gradient, and the inputs' sum would count each.
    AxisMask averaged = 0;
    for (size_t axis = 0; axis < std::min(placements.size(), diverges.size()); ++axis) {
      if (diverges[axis] && is_replicate(placements[axis])) {
        averaged |= mask_of(mesh[mesh.axis_names()[axis]]);
      }
    }
    results[index] = join_parts(results[index], mesh, placements, {.check = false}, averaged);
  }
  return results;
}

}  // namespace tessera
