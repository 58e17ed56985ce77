#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/pipeline/mailbox.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

/// Nearly every header fits in one message of this many numbers, the first of which is its length.
constexpr int64_t kHeaderNumbers = 96;
constexpr std::string_view kAxis = "pp";

int64_t take(std::span<const int64_t>& numbers) {
  return std::exchange(numbers, numbers.subspan(1)).front();
}

Layout carried_over(const Layout& layout, const Grid& source, const DeviceMesh& mesh) {
  Layout result = replicated_layout(mesh, layout.sizes);
  for (size_t axis = 0; axis < source.ndim(); ++axis) {
    if (const auto& state = layout.axes[axis]; source.sizes[axis] == grid_of(mesh).sizes[axis]) {
      result.axes[axis] = state;
    } else if (state.is_cut()) {
      result = place(result, mesh[source.names[axis]], {Shard(state.dim)}, "Pipeline");
    }
  }
  return result;
}

/// The order in memory decides what `view` allows and what `contiguous` copies.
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
      links_(mesh().world()) {}

void Mailbox::send(size_t to, int64_t label, const at::Tensor& tensor,
                   const std::optional<Layout>& target, bool wants_gradient) {
  if (to == own_) {
    arrived_[{to, label}] = {tensor.defined() ? tensor.detach() : tensor, {}, wants_gradient};
    return;
  }
  const ScopedValue<std::string_view> op(Recording::op, "pipeline");
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto& there = grid_of(meshes_[to]);
  if (!tensor.defined()) {
    send_header(there, {label});
    return;
  }
  const auto present = spec_on(tensor, mesh());
  const auto source = make_spec(mesh(), present->grid().id == grid_of(mesh()).id
                                            ? present->layout.reduced()
                                            : replicated_layout(mesh(), tensor.sizes()));
  const auto wanted = make_spec(
      meshes_[to], target ? *target : carried_over(source->layout, source->grid(), meshes_[to]));
  const auto shard = shard_under(tensor, *source);
  Sizes header{label, static_cast<int64_t>(tensor.scalar_type()), wants_gradient ? 1 : 0};
  encode(source->layout, header);
  encode(wanted->layout, header);
  header.insert(header.end(), tensor.strides().begin(), tensor.strides().end());
  send_header(there, std::move(header));

  int64_t bytes = 0;
  for (const int64_t receiver : there.ranks) {
    if (const auto region = piece_between(*source, *wanted, mesh().world().rank(), receiver)) {
      const auto piece = piece_of(shard, locate(*region, source->region()));
      bytes += piece.numel() * piece.element_size();
      links_.send(receiver, piece);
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
      links_.send(receiver, numbers.slice(0, 0, kHeaderNumbers));
      if (numbers.numel() > kHeaderNumbers) {
        links_.send(receiver, numbers.slice(0, kHeaderNumbers));
      }
    }
  }
}

void Mailbox::receive_next(size_t from) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto& world = mesh().world();
  const auto& there = grid_of(meshes_[from]);
  Sizes header;
  for (int64_t length = kHeaderNumbers; std::ssize(header) < length; length = header[0]) {
    const int64_t known = std::ssize(header);
    header.resize(length);
    links_.receive(header_sender(there, world.rank()),
                   at::from_blob(&header[known], {length - known}, at::kLong));
  }
  auto numbers = std::span<const int64_t>(header).subspan(1, header[0] - 1);
  auto& parcel = arrived_[{from, take(numbers)}];
  if (numbers.empty()) {
    return;
  }
  const auto dtype = static_cast<at::ScalarType>(take(numbers));
  parcel.wants_gradient = take(numbers) != 0;
  const auto source = make_spec(meshes_[from], parcel.source.emplace(decode(numbers)));
  const auto wanted = make_spec(mesh(), decode(numbers));
  const auto shard = allocate_shard(*wanted, at::dtype(dtype).device(world.device()));
  PieceWriter writer;
  for (const int64_t sender : there.ranks) {
    if (const auto region = piece_between(*source, *wanted, sender, world.rank())) {
      links_.receive(sender, writer.target(shard, locate(*region, wanted->region())));
    }
  }
  writer.finish();
  parcel.tensor =
      wrap(shard, in_senders_order(mesh(), wanted->layout, {numbers.data(), numbers.size()}));
}

Parcel Mailbox::receive(size_t from, int64_t label, const at::Tensor& expected) {
  if (from != own_ && is_dry_run(mesh().world())) {
    const auto layout = spec_on(expected, mesh())->layout.reduced();
    return {allocate(in_senders_order(mesh(), layout, expected.strides()), expected.options()),
            {},
            true};
  }
  while (!arrived_.contains({from, label})) {
    receive_next(from);
  }
  return std::move(arrived_.extract({from, label}).mapped());
}

}  // namespace tessera::detail
