#pragma once

#include <map>
#include <optional>
#include <span>

#include <tessera/dtensor/tensor/spec.h>
#include <tessera/pipeline/links.h>

namespace tessera::detail {

/// A layout without Partial as numbers, and back. `decode` consumes what it reads.
void encode(const Layout& layout, Sizes& numbers);
Layout decode(std::span<const int64_t>& numbers);

struct Parcel {
  /// On the receiver's mesh. It is undefined if the sender's was.
  at::Tensor tensor;
  /// How it lay on the sender's mesh.
  std::optional<Layout> source;
  bool wants_gradient = false;
};

/// Moves distributed tensors between disjoint meshes, straight from shard to shard. A header goes
/// ahead of each, so the receiver need not know its shape. All ranks of a mesh make the same calls.
class Mailbox {
 public:
  explicit Mailbox(std::vector<DeviceMesh> meshes);

  const std::vector<DeviceMesh>& meshes() const { return meshes_; }
  size_t own() const { return own_; }
  const DeviceMesh& mesh() const { return meshes_[own_]; }

  /// Does not wait. Without a `target`, the same axes cut the same dims on the other mesh.
  void send(size_t to, int64_t label, const at::Tensor& tensor,
            const std::optional<Layout>& target = std::nullopt, bool wants_gradient = false);
  /// Parcels with other labels that come first are kept. In a dry run, one like `expected` arrives.
  Parcel receive(size_t from, int64_t label, const at::Tensor& expected = {});
  void flush() { links_.flush(); }

 private:
  void send_header(const Grid& target, Sizes header);
  void receive_next(size_t from);

  std::vector<DeviceMesh> meshes_;
  size_t own_;
  Links links_;
  std::map<std::pair<size_t, int64_t>, Parcel> arrived_;
};

}  // namespace tessera::detail
