#include <numeric>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/aliases.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/ops/join_parts.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/bounded_cache.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

using namespace detail;

namespace {

constexpr AxisMask kAllAxes = ~AxisMask{0};
constexpr size_t kMostCachedSpecs = 1024;

uint64_t mix_placement(uint64_t key, const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    const auto [blocks, unit, balanced, first_block, zigzag] = shard->options;
    key = mix_all(
        key, std::array{shard->dim, blocks, unit, int64_t{balanced}, first_block, int64_t{zigzag}});
  } else if (const auto* partial = std::get_if<Partial>(&placement)) {
    key = mix(key, static_cast<uint64_t>(partial->op));
  }
  return mix(key, placement.index());
}

SpecPtr placed_spec(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                    std::string_view operation) {
  thread_local BoundedCache<SpecPtr, kMostCachedSpecs> cache;
  const uint64_t key = std::accumulate(placements.begin(), placements.end(),
                                       mix_all(MeshState::of(mesh).hash, sizes), mix_placement);
  return cache.get(key, [&] {
    const auto layout = place(replicated_layout(mesh, sizes), mesh, placements, operation);
    return make_spec(mesh, sizes.empty() ? layout.reduced() : layout);
  });
}

/// Redistributes `tensor` to `target`. It copies even if nothing has to move, so that a write to
/// the result has the same effect on every mesh.
DistributedTensor placed_copy(const at::Tensor& tensor, const SpecPtr& target,
                              std::string_view operation) {
  const auto* state = state_of(tensor);
  const bool is_there = state != nullptr && state->spec->mesh == target->mesh &&
                        state->spec->layout == target->layout;
  const auto placed = is_there ? tensor : relayout(tensor, target, kAllAxes, operation);
  const bool copies =
      state != nullptr && placed.is_alias_of(tensor) && target->grid().has_this_rank();
  return DistributedTensor(copies ? placed.clone(at::MemoryFormat::Contiguous) : placed);
}

}  // namespace

DistributedTensor::DistributedTensor(at::Tensor tensor) : at::Tensor(std::move(tensor)) {
  TESSERA_CHECK(
      is_distributed_tensor(*this),
      "DistributedTensor: this tensor is {}. Make one with distribute_tensor or from_local.",
      defined() ? "plain" : "undefined");
}

DistributedTensor DistributedTensor::from_local(const at::Tensor& local, const DeviceMesh& mesh,
                                                const Placements& placements,
                                                const FromLocalOptions& options) {
  return DistributedTensor(join_parts(local, mesh, placements, options));
}

DeviceMesh DistributedTensor::mesh() const {
  return state_of(*this)->spec->mesh;
}

Placements DistributedTensor::placements() const {
  return state_of(*this)->spec->placements();
}

at::Tensor DistributedTensor::to_local(const std::optional<Placements>& grad_placements) const {
  const auto& spec = *state_of(*this)->spec;
  auto layout = spec.layout.reduced();
  if (grad_placements) {
    const auto asked = place(layout, spec.mesh, *grad_placements, "to_local");
    for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
      auto& state = layout.axes[axis];
      TESSERA_CHECK(state.is_cut() ? asked.axes[axis].cuts(state.dim) : !asked.axes[axis].is_cut(),
                    "to_local: a gradient placed as {} does not have the shape of a part of {}.",
                    to_string(*grad_placements), spec.to_string());
      state = state.is_cut() ? state : asked.axes[axis];
    }
  }
  return local_view(*this, make_spec(spec.mesh, std::move(layout)));
}

at::Tensor DistributedTensor::full_tensor() const {
  const auto& spec = *state_of(*this)->spec;
  refuse_other_stage(*state_of(*this));
  spec.grid().coordinates();
  const auto whole = make_spec(spec.mesh, replicated_layout(spec.mesh, sizes()));
  const auto gathered = spec.layout.is_replicated()
                            ? clone(at::MemoryFormat::Contiguous)
                            : relayout(*this, whole, kAllAxes, "full_tensor");
  return unwrap_shard(gathered, whole,
                      {.gets_new_memory = spec.layout.axes_where(&AxisState::is_cut) != 0,
                       .claims_gradient = true});
}

DistributedTensor DistributedTensor::redistribute(const Placements& placements) const {
  return redistribute(mesh(), placements);
}

DistributedTensor DistributedTensor::redistribute(const DeviceMesh& mesh,
                                                  const Placements& placements) const {
  return placed_copy(*this, placed_spec(sizes(), mesh, placements, "redistribute"), "redistribute");
}

bool is_distributed_tensor(const at::Tensor& tensor) {
  return tensor.defined() && state_of(tensor) != nullptr;
}

at::Tensor full_tensor(const at::Tensor& tensor) {
  return is_distributed_tensor(tensor) ? DistributedTensor(tensor).full_tensor() : tensor;
}

DistributedTensor distribute_tensor(const at::Tensor& tensor, const DeviceMesh& mesh,
                                    const Placements& placements) {
  const auto target = placed_spec(tensor.sizes(), mesh, placements, "distribute_tensor");
  if (const auto& grid = grid_of(mesh); !is_distributed_tensor(tensor) && grid.has_this_rank()) {
    const ScopedValue<std::string_view> op(Recording::op, "distribute_tensor");
    check_replicated(tensor, *grid.line(grid.all_axes()).group, "distribute_tensor: the tensor",
                     "Use from_local for parts that differ by rank.");
  }
  return placed_copy(tensor, target, "distribute_tensor");
}

DistributedTensor shard_batch(const at::Tensor& batch, const DeviceMesh& mesh, int64_t dim) {
  const auto target = placed_spec(batch.sizes(), mesh.flatten(), {Shard(dim)}, "shard_batch");
  const at::Tensor sharded = placed_copy(batch, target, "shard_batch");
  const auto device = mesh.world().device();
  return DistributedTensor(
      sharded.device() == device
          ? sharded
          : wrap_shard(send_to(device, unwrap_shard(sharded, target)), target));
}

}  // namespace tessera
