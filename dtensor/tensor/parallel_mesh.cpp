#include <numeric>

#include <tessera/dtensor/parallel_mesh.h>
#include <tessera/dtensor/tensor/mesh_state.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

using detail::MeshState;

namespace {

constexpr const char* kReplicasAxis = "dp_replicate";
constexpr const char* kShardsAxis = "dp_shard";
constexpr const char* kSequenceAxis = "cp";
constexpr const char* kTensorAxis = "tp";
constexpr const char* kExpertsAxis = "ep";

/// The same ranks on a grid in which some axes divide the experts. Those are the innermost, whose
/// ranks are the nearest to each other. A named axis that they take only a factor of becomes two
/// axes of the grid.
DeviceMesh with_expert_axes(const DeviceMesh& mesh, int64_t degree) {
  const auto& plain = detail::grid_of(mesh);
  detail::Sizes taken(plain.ndim());
  for (size_t axis = plain.ndim(); axis-- > 0; degree /= taken[axis]) {
    taken[axis] = std::gcd(degree, plain.sizes[axis]);
  }
  std::vector<MeshState::Axis> axes;
  std::vector<std::string> names;
  detail::Sizes sizes;
  detail::AxisMask of_experts = 0;
  for (size_t axis = 0; axis < plain.ndim(); ++axis) {
    auto& named = axes.emplace_back(plain.names[axis]);
    const auto add = [&](int64_t size) {
      names.push_back(named.parts.empty() ? named.name : named.name + "_" + kExpertsAxis);
      named.parts.push_back(sizes.size());
      sizes.push_back(size);
    };
    if (taken[axis] == 1 || taken[axis] < plain.sizes[axis]) {
      add(plain.sizes[axis] / taken[axis]);
    }
    if (taken[axis] > 1) {
      of_experts |= detail::axis_bit(sizes.size());
      add(taken[axis]);
    }
  }
  return MeshState::handle(
      std::make_shared<detail::Grid>(plain.world, names, sizes, plain.ranks, of_experts), axes);
}

/// `mesh`, with only those parts of each axis that are among the grid's axes `kept`.
DeviceMesh restricted_to(const DeviceMesh& mesh, detail::AxisMask kept) {
  auto axes = MeshState::of(mesh).axes;
  for (auto& axis : axes) {
    std::erase_if(axis.parts, [&](size_t part) { return !detail::has_axis(kept, part); });
  }
  return MeshState::handle(MeshState::of(mesh).grid, std::move(axes));
}

bool has_sequence_axis(const DeviceMesh& mesh) {
  return std::ranges::count(mesh.axis_names(), kSequenceAxis) > 0;
}

}  // namespace

DeviceMesh ParallelMesh::build(const World& world, const ParallelDims& dims,
                               std::vector<int64_t> ranks) {
  std::vector<MeshAxis> axes{{kReplicasAxis, dims.dp_replicate}, {kShardsAxis, dims.dp_shard}};
  if (dims.cp != 1) {
    axes.push_back({kSequenceAxis, dims.cp});
  }
  axes.push_back({kTensorAxis, dims.tp});
  const DeviceMesh mesh(world, axes, std::move(ranks));
  detail::check_expert_degree(dims);
  return dims.ep == 1 ? mesh : with_expert_axes(mesh, dims.ep);
}

void detail::check_expert_degree(const ParallelDims& dims) {
  TESSERA_CHECK(dims.ep > 0 && dims.size() % dims.ep == 0,
                "ep ({}) adds no ranks, so it must divide the {} of a stage: dp_replicate {} x "
                "dp_shard {} x cp {} x tp {}.",
                dims.ep, dims.size(), dims.dp_replicate, dims.dp_shard, dims.cp, dims.tp);
}

DeviceMesh ParallelDims::build_mesh(const World& world) const {
  return ParallelMesh::build(world, *this, detail::everyone_in(world).ranks());
}

DeviceMesh ParallelMesh::batch() const {
  return mesh_[{kReplicasAxis, kShardsAxis}];
}

DeviceMesh ParallelMesh::sequence() const {
  return has_sequence_axis(mesh_) ? mesh_[kSequenceAxis]
                                  : restricted_to(mesh_, 0).flatten(kSequenceAxis);
}

DeviceMesh ParallelMesh::tensor() const {
  return mesh_[kTensorAxis];
}

DeviceMesh ParallelMesh::weights() const {
  if (!has_sequence_axis(mesh_)) {
    return batch();
  }
  return MeshState::handle(MeshState::of(mesh_).grid,
                           {MeshState::of(mesh_[kReplicasAxis]).axes[0],
                            MeshState::of(mesh_[{kShardsAxis, kSequenceAxis}].flatten()).axes[0]});
}

bool ParallelMesh::shards_weights() const {
  return mesh_.size(kShardsAxis) * sequence().size() > 1;
}

DeviceMesh ParallelMesh::experts() const {
  return restricted_to(mesh_, detail::grid_of(mesh_).expert_axes).flatten(kExpertsAxis);
}

DeviceMesh ParallelMesh::expert_tensor() const {
  return restricted_to(tensor(), ~detail::grid_of(mesh_).expert_axes);
}

DeviceMesh ParallelMesh::expert_weights() const {
  return restricted_to(weights(), ~detail::grid_of(mesh_).expert_axes);
}

}  // namespace tessera
