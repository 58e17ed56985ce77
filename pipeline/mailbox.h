#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>

#include <tessera/dtensor/tensor/spec.h>
#include <tessera/pipeline/links.h>
#include <tessera/runtime/comm/group.h>
#include <tessera/runtime/support/pieces.h>

namespace tessera::detail {

/// Serialize a layout that has no Partial axis, and read one back. `decode` consumes what it reads.
void encode(const Layout& layout, Sizes& numbers);
Layout decode(std::span<const int64_t>& numbers);

/// A tensor on its way between meshes.
struct Parcel {
  /// It may be undefined.
  at::Tensor tensor;
  /// Its layout at the other end: on the receiver's mesh when sending, and on the sender's once
  /// received. If the sender gives none, the same axes shard the same dims on both.
  std::optional<Layout> far_layout;
  bool wants_gradient = false;
  /// If the tensor repeats that of an earlier parcel, the index of that parcel, and `tensor` is
  /// undefined. Otherwise -1.
  int64_t same_as = -1;
  /// Whether it shared memory with another tensor of the shipment before it was sent.
  bool shares_memory = false;
};

/// A shipment: parcels that travel together, under one label.
using Parcels = std::vector<Parcel>;

/// Moves distributed tensors between disjoint meshes, straight from shard to shard. A header goes
/// ahead of each shipment, so the receiver need not know its shapes. All ranks of a mesh make the
/// same calls.
///
/// Headers travel over `Links`, and so does data unless NCCL carries it. Such a send starts at
/// once and never waits. An NCCL send may hold up its GPU until the receive is launched, so both
/// are launched only by `exchange`, which all meshes must call in one agreed order.
class Mailbox {
 public:
  /// Numbers of shipments.
  struct Counts {
    int64_t sends = 0;
    int64_t receives = 0;
  };

  explicit Mailbox(std::vector<DeviceMesh> meshes);

  const std::vector<DeviceMesh>& meshes() const { return meshes_; }
  size_t own() const { return own_; }
  const DeviceMesh& mesh() const { return meshes_[own_]; }

  /// Connects NCCL, and the links that carry headers, to meshes that make the same call for this
  /// one. Any other connection is made when it is first used.
  void connect(const std::set<size_t>& peers);

  /// The tensors must not change until `flush` has returned.
  void send(size_t to, int64_t label, Parcels parcels);
  /// Launches the oldest shipments to and from `peer` as one NCCL group. `peer` makes the mirrored
  /// call. Without NCCL it does nothing.
  void exchange(size_t peer, Counts counts);
  /// Waits for the shipment with this label, and keeps any others that arrive first. A dry run
  /// returns new tensors like those of `expected`.
  Parcels receive(size_t from, int64_t label, const Parcels& expected = {});
  /// Waits for all that was sent.
  void flush();

 private:
  /// A shipment whose header has come. Its parcels hold bare shards, which `pieces` are to fill.
  struct Incoming {
    int64_t label;
    Parcels parcels;
    std::vector<SpecPtr> specs;
    PeerMessages pieces;
    PieceWriter writer;
  };

  /// NCCL's traffic with another mesh.
  struct Peer {
    /// The ranks of both meshes.
    Group* gpus = nullptr;
    std::deque<PeerMessages> unsent;
    /// The last exchange, and what it brings.
    Completion running;
    std::vector<Incoming> incoming;
  };

  Group& connected_gpus(size_t peer);
  void pack(size_t to, const Parcel& parcel, Sizes& header, PeerMessages& pieces) const;
  void send_header(const Grid& target, Sizes header);
  Incoming receive_header(size_t from);
  void note_arrival(size_t from, Incoming incoming);
  void finish_exchange(size_t peer);

  std::vector<DeviceMesh> meshes_;
  size_t own_;
  Links links_;
  bool uses_nccl_;
  std::map<size_t, Peer> peers_;
  std::map<std::pair<size_t, int64_t>, Parcels> arrived_;
};

}  // namespace tessera::detail
