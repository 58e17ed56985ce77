#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/pipeline/mailbox.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

/// Nearly every header fits in one message of this many numbers, the first of which is its length.
constexpr int64_t kHeaderNumbers = 96;
constexpr std::string_view kAxis = "pp";

/// Stands in a header for the dtype of an undefined tensor.
constexpr int64_t kNoTensor = -1;

int64_t take(std::span<const int64_t>& numbers) {
  return std::exchange(numbers, numbers.subspan(1)).front();
}

void append(PeerMessages& all, const PeerMessages& more) {
  for (const auto& [rank, message] : more) {
    std::ranges::copy(message, std::back_inserter(all[rank]));
  }
}

Sizes sizes_of_parts(const MeshState::Axis& axis, const Grid& grid) {
  Sizes sizes;
  for (const size_t part : axis.parts) {
    sizes.push_back(grid.sizes[part]);
  }
  return sizes;
}

/// The layout on `mesh` that is most like `layout` on `source`. Axes are matched by name.
Layout carried_over(const Layout& layout, const DeviceMesh& source, const DeviceMesh& mesh) {
  Layout result = replicated_layout(mesh, layout.sizes);
  const auto& targets = MeshState::of(mesh).axes;
  for (const auto& axis : MeshState::of(source).axes) {
    const auto target = std::ranges::find(targets, axis.name, &MeshState::Axis::name);
    if (target == targets.end()) {
      continue;
    }
    if (sizes_of_parts(axis, grid_of(source)) == sizes_of_parts(*target, grid_of(mesh))) {
      for (size_t part = 0; part < axis.parts.size(); ++part) {
        result.axes[target->parts[part]] = layout.axes[axis.parts[part]];
      }
    } else if (const auto& state = layout.axes[axis.parts[0]]; state.is_cut()) {
      result = place(result, mesh[axis.name], {Shard(state.dim)}, "Pipeline");
    }
  }
  return result;
}

/// A spec with the sender's stride order, which decides what `view` allows and what `contiguous`
/// copies.
SpecPtr in_senders_order(const DeviceMesh& mesh, const Layout& layout, at::IntArrayRef strides) {
  return make_spec(mesh, layout, {}, at::infer_dense_strides(layout.sizes, strides));
}

int64_t header_sender(const Grid& source, int64_t receiver) {
  return source.ranks[receiver % source.ranks.size()];
}

}  // namespace

void encode(const Layout& layout, Sizes& numbers) {
  numbers.insert(numbers.end(), {std::ssize(layout.sizes), std::ssize(layout.axes)});
  numbers.insert(numbers.end(), layout.sizes.begin(), layout.sizes.end());
  for (const auto& state : layout.axes) {
    const auto& runs = state.owners.pattern();
    numbers.insert(numbers.end(),
                   {state.is_cut() ? state.dim : -1, state.owners.repeats(), std::ssize(runs)});
    for (const auto& run : runs) {
      numbers.insert(numbers.end(), {run.length, run.owner});
    }
  }
}

Layout decode(std::span<const int64_t>& numbers) {
  Layout layout{Sizes(take(numbers)), AxisStates(take(numbers))};
  std::ranges::generate(layout.sizes, [&] { return take(numbers); });
  for (auto& state : layout.axes) {
    const int64_t dim = take(numbers);
    const int64_t repeats = take(numbers);
    Owners::Runs runs(take(numbers));
    std::ranges::generate(runs, [&] { return Owners::Run{take(numbers), take(numbers)}; });
    state = dim < 0 ? AxisState{} : AxisState::cut(dim, Owners(runs, repeats));
  }
  return layout;
}

Mailbox::Mailbox(std::vector<DeviceMesh> meshes)
    : meshes_(std::move(meshes)),
      own_(std::ranges::find_if(meshes_, &DeviceMesh::contains_this_rank) - meshes_.begin()),
      links_(mesh().world()),
      uses_nccl_(everyone_in(mesh().world()).uses_nccl(mesh().world().device())) {}

Group& Mailbox::connected_gpus(size_t peer) {
  auto& group = peers_[peer].gpus;
  if (group == nullptr) {
    Ranks ranks = grid_of(mesh()).ranks;
    std::ranges::copy(grid_of(meshes_[peer]).ranks, std::back_inserter(ranks));
    std::ranges::sort(ranks);
    auto& both = group_of(mesh().world(), ranks);
    both.connect(mesh().world().device());
    group = &both;
  }
  return *group;
}

// Connecting waits for the other end, so all ranks take the meshes, and the links, in one order.
void Mailbox::connect(const std::set<size_t>& peers) {
  const ScopedValue<std::string_view> op(Recording::op, "pipeline");
  const int64_t self = mesh().world().rank();
  for (const size_t peer : peers) {
    const auto& there = grid_of(meshes_[peer]);
    std::set<std::pair<int64_t, int64_t>> links{{header_sender(there, self), self}};
    for (const int64_t receiver : there.ranks) {
      if (header_sender(grid_of(mesh()), receiver) == self) {
        links.emplace(self, receiver);
      }
    }
    for (const auto& [sender, receiver] : links) {
      link_between(mesh().world(), sender, receiver).connect(at::kCPU);
    }
    if (uses_nccl_) {
      connected_gpus(peer);
    }
  }
}

void Mailbox::send(size_t to, int64_t label, Parcels parcels) {
  if (to == own_) {
    for (auto& parcel : parcels) {
      parcel.tensor = parcel.tensor.defined() ? parcel.tensor.detach() : parcel.tensor;
      parcel.far_layout.reset();
    }
    arrived_[{to, label}] = std::move(parcels);
    return;
  }
  const ScopedValue<std::string_view> op(Recording::op, "pipeline");
  const at::AutoDispatchBelowADInplaceOrView guard;
  Sizes header{label};
  PeerMessages pieces;
  for (const auto& parcel : parcels) {
    pack(to, parcel, header, pieces);
  }
  send_header(grid_of(meshes_[to]), std::move(header));
  if (uses_nccl_) {
    peers_[to].unsent.push_back(std::move(pieces));
    return;
  }
  for (auto& [receiver, message] : pieces) {
    links_.send(receiver, std::move(message));
  }
}

void Mailbox::pack(size_t to, const Parcel& parcel, Sizes& header, PeerMessages& pieces) const {
  const auto& tensor = parcel.tensor;
  header.insert(header.end(),
                {parcel.same_as, parcel.shares_memory ? 1 : 0, parcel.wants_gradient ? 1 : 0,
                 tensor.defined() ? static_cast<int64_t>(tensor.scalar_type()) : kNoTensor});
  if (!tensor.defined()) {
    return;
  }
  const auto present = spec_on(tensor, mesh());
  const auto source = make_spec(mesh(), present->grid().id == grid_of(mesh()).id
                                            ? present->layout.reduced()
                                            : replicated_layout(mesh(), tensor.sizes()));
  const auto wanted =
      make_spec(meshes_[to], parcel.far_layout ? *parcel.far_layout
                                               : carried_over(source->layout, mesh(), meshes_[to]));
  encode(source->layout, header);
  encode(wanted->layout, header);
  header.insert(header.end(), tensor.strides().begin(), tensor.strides().end());

  // A plain tensor may be on the host, but arrives on the world's device.
  const auto shard = send_to(mesh().world().device(), shard_under(tensor, *source));
  int64_t bytes = 0;
  for (const int64_t receiver : grid_of(meshes_[to]).ranks) {
    if (const auto region = piece_between(*source, *wanted, mesh().world().rank(), receiver)) {
      const auto piece = piece_of(shard, locate(*region, source->region()));
      bytes += piece.numel() * piece.element_size();
      pieces[receiver].push_back(piece);
    }
  }
  Recording::add_collective(Collective::Send, kAxis, bytes);
}

void Mailbox::send_header(const Grid& target, Sizes header) {
  header.insert(header.begin(), std::ssize(header) + 1);
  header.resize(std::max<size_t>(header.size(), kHeaderNumbers));
  const auto numbers = at::tensor(header);
  for (const int64_t receiver : target.ranks) {
    if (header_sender(grid_of(mesh()), receiver) == mesh().world().rank()) {
      links_.send(receiver, {numbers.slice(0, 0, kHeaderNumbers)});
      if (numbers.numel() > kHeaderNumbers) {
        links_.send(receiver, {numbers.slice(0, kHeaderNumbers)});
      }
    }
  }
}

Mailbox::Incoming Mailbox::receive_header(size_t from) {
  const auto& world = mesh().world();
  const auto& there = grid_of(meshes_[from]);
  Sizes header;
  for (int64_t length = kHeaderNumbers; std::ssize(header) < length; length = header[0]) {
    const int64_t known = std::ssize(header);
    header.resize(length);
    links_.receive(header_sender(there, world.rank()),
                   {at::from_blob(&header[known], {length - known}, at::kLong)});
  }
  auto numbers = std::span<const int64_t>(header).subspan(1, header[0] - 1);
  Incoming incoming{.label = take(numbers)};
  while (!numbers.empty()) {
    auto& parcel = incoming.parcels.emplace_back();
    auto& spec = incoming.specs.emplace_back();
    parcel.same_as = take(numbers);
    parcel.shares_memory = take(numbers) != 0;
    parcel.wants_gradient = take(numbers) != 0;
    const int64_t dtype = take(numbers);
    if (dtype == kNoTensor) {
      continue;
    }
    const auto source = make_spec(meshes_[from], parcel.far_layout.emplace(decode(numbers)));
    const auto wanted = make_spec(mesh(), decode(numbers));
    Sizes strides(wanted->layout.sizes.size());
    std::ranges::generate(strides, [&] { return take(numbers); });
    spec = in_senders_order(mesh(), wanted->layout, strides);
    parcel.tensor = allocate_shard(
        *wanted, at::dtype(static_cast<at::ScalarType>(dtype)).device(world.device()));
    for (const int64_t sender : there.ranks) {
      if (const auto region = piece_between(*source, *wanted, sender, world.rank())) {
        incoming.pieces[sender].push_back(
            incoming.writer.target(parcel.tensor, locate(*region, wanted->region())));
      }
    }
  }
  return incoming;
}

void Mailbox::note_arrival(size_t from, Incoming incoming) {
  incoming.writer.finish();
  for (size_t index = 0; index < incoming.parcels.size(); ++index) {
    if (auto& tensor = incoming.parcels[index].tensor; tensor.defined()) {
      tensor = wrap(tensor, incoming.specs[index]);
    }
  }
  arrived_[{from, incoming.label}] = std::move(incoming.parcels);
}

void Mailbox::exchange(size_t peer, Counts counts) {
  if (!uses_nccl_ || peer == own_ || counts.sends + counts.receives == 0) {
    return;
  }
  const ScopedValue<std::string_view> op(Recording::op, "pipeline");
  const at::AutoDispatchBelowADInplaceOrView guard;
  auto& gpus = connected_gpus(peer);
  // A running exchange keeps its sent tensors alive, so finish the last one with this mesh first.
  finish_exchange(peer);
  auto& state = peers_[peer];
  PeerMessages sent;
  PeerMessages received;
  for (int64_t count = 0; count < counts.sends; ++count) {
    append(sent, state.unsent.at(0));
    state.unsent.pop_front();
  }
  for (int64_t count = 0; count < counts.receives; ++count) {
    append(received, state.incoming.emplace_back(receive_header(peer)).pieces);
  }
  if (!sent.empty() || !received.empty()) {
    state.running = gpus.send_receive(sent, received);
  }
}

void Mailbox::finish_exchange(size_t peer) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  auto& state = peers_[peer];
  if (state.running) {
    std::exchange(state.running, nullptr)();
  }
  for (auto& incoming : std::exchange(state.incoming, {})) {
    note_arrival(peer, std::move(incoming));
  }
}

Parcels Mailbox::receive(size_t from, int64_t label, const Parcels& expected) {
  if (from != own_ && is_dry_run(mesh().world())) {
    auto parcels = expected;
    for (auto& parcel : parcels) {
      if (auto& tensor = parcel.tensor; tensor.defined()) {
        const auto layout = spec_on(tensor, mesh())->layout.reduced();
        tensor = allocate(in_senders_order(mesh(), layout, tensor.strides()), tensor.options());
      }
    }
    return parcels;
  }
  const std::pair key(from, label);
  if (uses_nccl_ && !arrived_.contains(key)) {
    finish_exchange(from);
    TESSERA_CHECK(arrived_.contains(key), "Pipeline: no exchange with mesh {} has brought {}.",
                  from, label);
  }
  while (!arrived_.contains(key)) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    auto incoming = receive_header(from);
    for (const auto& [sender, message] : incoming.pieces) {
      links_.receive(sender, message);
    }
    note_arrival(from, std::move(incoming));
  }
  return std::move(arrived_.extract(key).mapped());
}

void Mailbox::flush() {
  for (const auto& [peer, state] : peers_) {
    finish_exchange(peer);
  }
  links_.flush();
}

}  // namespace tessera::detail
