#pragma once

#include <initializer_list>
#include <iosfwd>
#include <string_view>

#include <tessera/runtime/world.h>

namespace tessera {

namespace detail {

struct MeshState;
}  // namespace detail

struct MeshAxis {
  std::string name;
  int64_t size;
};

/// Ranks arranged along named axes, the last varying fastest. A cheap handle.
///
/// Slices and flattenings of one mesh mix freely: a tensor on any of them is replicated on the axes
/// that it does not mention. Making a mesh needs no communication.
class DeviceMesh {
 public:
  /// A mesh of all the world's ranks.
  DeviceMesh(const World& world, const std::vector<MeshAxis>& axes);
  /// A mesh of the given ranks. The others may hold it too, to move tensors to or from it.
  DeviceMesh(const World& world, const std::vector<MeshAxis>& axes, std::vector<int64_t> ranks);

  /// The slice through this rank along the named axes, in the order given.
  DeviceMesh operator[](std::string_view axis) const;
  DeviceMesh operator[](std::initializer_list<std::string_view> axes) const;
  /// The same ranks along one axis. Its default name joins the old ones with "_".
  DeviceMesh flatten(std::string name = {}) const;

  const World& world() const;
  int64_t ndim() const;
  std::vector<std::string> axis_names() const;
  /// The number of ranks, in all or along one axis.
  int64_t size() const;
  int64_t size(std::string_view axis) const;
  /// This rank's position, in the flattened mesh or along one axis.
  int64_t local_rank() const;
  int64_t local_rank(std::string_view axis) const;
  bool contains_this_rank() const;
  /// The world's ranks in this slice, in row-major order.
  std::vector<int64_t> ranks() const;

  /// For example "DeviceMesh(dp=2, tp=4)".
  std::string to_string() const;
  bool operator==(const DeviceMesh& other) const;

 private:
  friend struct detail::MeshState;

  explicit DeviceMesh(std::shared_ptr<const detail::MeshState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::MeshState> state_;
};

std::ostream& operator<<(std::ostream& stream, const DeviceMesh& mesh);

/// The degrees of the usual kinds of parallelism.
struct ParallelDims {
  int64_t dp_replicate = 1;
  int64_t dp_shard = 1;
  int64_t tp = 1;
  /// The ranks that share each sequence.
  int64_t cp = 1;
  /// How many of the ranks the experts are spread over. It adds no ranks, and must divide `size()`.
  int64_t ep = 1;

  int64_t size() const { return dp_replicate * dp_shard * cp * tp; }
  /// A mesh with the axes "dp_replicate", "dp_shard" and "tp", those of size 1 included. If `cp` is
  /// above 1, "cp" comes before "tp". ParallelMesh gives its slices by role.
  DeviceMesh build_mesh(const World& world) const;
};

}  // namespace tessera
