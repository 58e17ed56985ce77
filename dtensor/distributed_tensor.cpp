#include <numeric>

#include <tessera/dtensor/comm/recording.h>
#include <tessera/dtensor/differentiable.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/layout/route.h>
#include <tessera/dtensor/support/bounded_cache.h>
#include <tessera/dtensor/support/device.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/hash.h>
#include <tessera/dtensor/support/scoped_value.h>
#include <tessera/dtensor/tensor/agreement.h>

namespace tessera {

using namespace detail;

namespace {

constexpr AxisMask kAllAxes = ~AxisMask{0};
constexpr size_t kMostCachedSpecs = 1024;

uint64_t mix_placement(uint64_t key, const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    const auto [blocks, unit, balanced] = shard->options;
    key = mix_all(key, std::array{shard->dim, blocks, unit, int64_t{balanced}});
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

/// Each rank's shape and fingerprint, in the order of the grid.
struct Parts {
  Parts(const at::Tensor& local, const Grid& grid, bool with_values) : grid(grid) {
    auto& group = *grid.line(grid.all_axes()).group;
    const auto different =
        group.dissenters(local.dim() << 8 | static_cast<int>(local.scalar_type()));
    TESSERA_CHECK(different.empty(),
                  "from_local: the dtype or the number of dims on {} differs from that on rank {}.",
                  name_ranks(different), grid.ranks[0]);
    auto card = local.sizes().vec();
    card.push_back(with_values ? static_cast<int64_t>(fingerprint(local)) : 0);
    shapes = group.share(card);
    for (auto& shape : shapes) {
      fingerprints.push_back(shape.back());
      shape.pop_back();
    }
  }

  size_t index_of(const Sizes& coordinates) const {
    return std::ranges::find(grid.ranks, grid.rank_at(coordinates)) - grid.ranks.begin();
  }

  Sizes global_shape(const DeviceMesh& mesh, const Placements& placements) const {
    Sizes shape = shapes[0];
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      AxisMask cutting = 0;
      for (size_t axis = 0; axis < std::min<size_t>(placements.size(), mesh.ndim()); ++axis) {
        const auto* shard = std::get_if<Shard>(&placements[axis]);
        if (shard != nullptr && (shard->dim == dim || shard->dim == dim - std::ssize(shape))) {
          for (const size_t part : MeshState::of(mesh).axes[axis].parts) {
            cutting |= axis_bit(part);
          }
        }
      }
      shape[dim] = 0;
      for (const auto& peer : peers_along(cutting, grid.sizes, Sizes(grid.ndim()))) {
        shape[dim] += shapes[index_of(peer)][dim];
      }
    }
    return shape;
  }

  void check(const Layout& layout) const {
    Ranks unequal;
    int64_t reference = 0;
    for (const auto& peer : peers_along(grid.all_axes(), grid.sizes, Sizes(grid.ndim()))) {
      const size_t index = index_of(peer);
      const auto expected = sizes_of(layout.region(peer));
      TESSERA_CHECK(shapes[index] == expected,
                    "from_local: rank {} has a part of shape {}, but holds {} of {}.",
                    grid.ranks[index], shapes[index], expected, describe(layout, grid));
      const auto first =
          peers_along(layout.axes_where(&AxisState::is_replicated), grid.sizes, peer)[0];
      if (fingerprints[index] != fingerprints[index_of(first)]) {
        reference = unequal.empty() ? grid.rank_at(first) : reference;
        unequal.push_back(grid.ranks[index]);
      }
    }
    TESSERA_CHECK(
        unequal.empty(),
        "from_local: the tensor is {}, but the values on {} differ from those of a replica, "
        "such as rank {}.",
        describe(layout, grid), name_ranks(unequal), reference);
  }

  const Grid& grid;
  std::vector<Sizes> shapes;
  Sizes fingerprints;
};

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
  TESSERA_CHECK(local.defined() && !is_distributed_tensor(local),
                "from_local: the part must be a plain tensor.");
  const ScopedValue<std::string_view> op(Recording::op, "from_local");
  std::optional<Parts> parts;
  if (options.check || !options.shape) {
    parts.emplace(local, grid_of(mesh), options.check);
  }
  const auto shape = options.shape ? *options.shape : parts.value().global_shape(mesh, placements);
  const auto layout = place(replicated_layout(mesh, shape), mesh, placements, "from_local");
  TESSERA_CHECK(local.is_floating_point() || local.is_complex() ||
                    std::ranges::count(placements, Placement(Partial(ReduceOp::Avg))) == 0,
                "from_local: Partial(avg) needs a floating dtype, not {}.",
                c10::toString(local.scalar_type()));
  if (parts) {
    parts->check(layout);
  }
  const auto tensor = wrap_shard(local, make_spec(mesh, layout));
  return DistributedTensor(
      shape.empty() ? conform(tensor, make_spec(mesh, layout.reduced()), "from_local") : tensor);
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
  return unwrap_shard(*this, make_spec(spec.mesh, std::move(layout)));
}

at::Tensor DistributedTensor::full_tensor() const {
  const auto& spec = *state_of(*this)->spec;
  spec.grid().coordinates();
  const auto whole = make_spec(spec.mesh, replicated_layout(spec.mesh, sizes()));
  const auto gathered =
      spec.layout.is_replicated() ? clone() : relayout(*this, whole, kAllAxes, "full_tensor");
  return unwrap_shard(gathered, whole);
}

DistributedTensor DistributedTensor::redistribute(const Placements& placements) const {
  return redistribute(mesh(), placements);
}

DistributedTensor DistributedTensor::redistribute(const DeviceMesh& mesh,
                                                  const Placements& placements) const {
  const auto target = placed_spec(sizes(), mesh, placements, "redistribute");
  const auto& spec = *state_of(*this)->spec;
  if (spec.mesh == target->mesh && spec.layout == target->layout) {
    return *this;
  }
  return DistributedTensor(relayout(*this, target, kAllAxes, "redistribute"));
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
  return DistributedTensor(relayout(tensor, target, kAllAxes, "distribute_tensor"));
}

DistributedTensor shard_batch(const at::Tensor& batch, const DeviceMesh& mesh) {
  const auto target = placed_spec(batch.sizes(), mesh.flatten(), {Shard(0)}, "shard_batch");
  const auto sharded = relayout(batch, target, kAllAxes, "shard_batch");
  // Reading a tensor on a GPU would stall the host in every step.
  if (const auto& grid = grid_of(mesh); batch.is_cpu()) {
    const ScopedValue<std::string_view> op(Recording::op, "shard_batch");
    check_replicated(state_of(sharded)->local, *grid.line(grid.all_axes() & ~mask_of(mesh)).group,
                     "shard_batch: the batch",
                     "Ranks that are to hold the same rows must be given the same batch.");
  }
  const auto device = mesh.world().device();
  return DistributedTensor(
      sharded.device() == device
          ? sharded
          : wrap_shard(send_to(device, unwrap_shard(sharded, target)), target));
}

}  // namespace tessera
