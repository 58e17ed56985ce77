#include <set>

#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/bounded_cache.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

using Kind = Hop::Kind;

constexpr size_t kMostCachedMoves = 4096;

const Hop& hop_of(const Transfer::Item& item) {
  return item.move->hops[item.next_hop];
}

bool is_done(const Transfer::Item& item) {
  return item.next_hop == item.move->hops.size();
}

/// Makes a replicated value Partial: the first rank keeps it, and the others hold the identity.
at::Tensor spread(const at::Tensor& shard, const Hop& hop, const Grid& grid) {
  const bool is_idempotent = hop.op != ReduceOp::Sum && hop.op != ReduceOp::Product;
  if (is_idempotent || grid.line(hop.axes).group->index() == 0) {
    return shard;
  }
  const int64_t neutral = hop.op == ReduceOp::Sum ? 0 : 1;
  // If the shard is one expanded value, so is the identity, which then takes no memory.
  if (shard.numel() > 1 && std::ranges::count(shard.strides(), 0) == shard.dim()) {
    return shard.new_full({}, neutral).expand_as(shard);
  }
  auto identity = at::full_like(shard, neutral);
  if (shard.unsafeGetTensorImpl()->is_wrapped_number()) {
    identity.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return identity;
}

at::Tensor run_locally(const at::Tensor& shard, const Hop& hop, const Grid& grid) {
  if (hop.kind == Kind::Spread) {
    return spread(shard, hop, grid);
  }
  if (hop.kind == Kind::Slice) {
    return piece_of(shard, hop.sent[0]).reshape(hop.sizes);
  }
  auto padded = shard.new_zeros(hop.sizes);
  PieceWriter writer;
  const auto target = writer.target(padded, hop.received[0]);
  target.copy_(shard.reshape(target.sizes()));
  writer.finish();
  return padded;
}

/// Items with equal keys share a collective. Only reductions care about the dtype.
auto batch_key(const Transfer::Item& item) {
  const auto& hop = hop_of(item);
  const bool reduces = hop.kind == Kind::AllReduce || hop.kind == Kind::ReduceScatter;
  return std::tuple(hop.kind, item.move->grid->id, hop.axes, hop.op, item.shard.is_cpu(),
                    reduces ? item.shard.scalar_type() : at::kByte);
}

int64_t result_bytes(const Transfer::Item& item) {
  return product(hop_of(item).sizes) * item.shard.element_size();
}

uint64_t tag_with(uint64_t tag, const Transfer::Item& item) {
  return mix(mix(mix(tag, item.move->tag), item.identity),
             static_cast<uint64_t>(item.shard.scalar_type()));
}

/// Whether the batch is an all-gather that is large enough to gain from sharing its result, and
/// whose parts can be written straight to their places.
bool suits_gather_to_read(std::span<Transfer::Item* const> batch) {
  constexpr int64_t kFewestBytes = int64_t{1} << 20;
  int64_t bytes = 0;
  for (const auto* item : batch) {
    const Hop& hop = hop_of(*item);
    if (hop.kind != Kind::AllGather || !item->is_only_read || !item->shard.is_cpu() ||
        !std::ranges::all_of(hop.received, is_evenly_spaced)) {
      return false;
    }
    bytes += result_bytes(*item);
  }
  return bytes >= kFewestBytes;
}

}  // namespace

MovePtr find_move(const DeviceMesh& mesh, const Layout& from, const Layout& to) {
  thread_local BoundedCache<MovePtr, kMostCachedMoves> cache;
  const auto& grid = MeshState::of(mesh).grid;
  const uint64_t tag = mix(mix(grid->id, from.hash()), to.hash());
  return cache.get(
      tag,
      [&] {
        return std::make_shared<const Move>(
            grid, find_route(from, to, grid->sizes, grid->coordinates()), product(from.sizes), tag);
      },
      [&](const MovePtr& /*move*/) {
        return 1 + (from.count_runs() + to.count_runs()) / kRunsPerEntry;
      });
}

Transfer::Transfer(std::vector<Item> items) : items_(std::move(items)) {
  advance();
}

void Transfer::advance() {
  const at::AutoDispatchBelowADInplaceOrView guard;
  c10::SmallVector<Item*, 16> ready;
  for (auto& item : items_) {
    for (; !is_done(item) && !hop_of(item).communicates(); ++item.next_hop) {
      item.shard = run_locally(item.shard, hop_of(item), *item.move->grid);
    }
    if (is_done(item)) {
      continue;
    }
    // Later kinds of hop wait, so that the items which come to them later can share a collective.
    if (!ready.empty() && hop_of(item).kind < hop_of(*ready[0]).kind) {
      ready.clear();
    }
    if (ready.empty() || hop_of(item).kind == hop_of(*ready[0]).kind) {
      ready.push_back(&item);
    }
  }
  // Within a batch wide elements come first, so that every piece is aligned in a packed buffer.
  std::ranges::sort(ready, {}, [](auto* item) {
    return std::tuple(batch_key(*item), -item->shard.element_size(), item);
  });
  // The batches do not depend on each other, so none waits for another to end.
  for (auto* first = ready.begin(); first != ready.end();) {
    auto* const last = std::find_if(first, ready.end(), [key = batch_key(**first)](auto* item) {
      return batch_key(*item) != key;
    });
    auto earlier = std::exchange(pending_, nullptr);
    start({std::exchange(first, last), last});
    if (earlier) {
      pending_ = [earlier = std::move(earlier), later = std::move(pending_)] {
        earlier();
        later();
      };
    }
  }
}

void Transfer::start_gather_to_read(std::span<Item* const> batch) {
  const auto& [group, axis] = batch[0]->move->grid->line(hop_of(*batch[0]).axes);
  Purpose purpose{.axis = axis};
  Message input;
  // Each result starts on a cache line of its own.
  Sizes offsets{0};
  int64_t filled = 0;
  for (const auto* item : batch) {
    purpose.tag = tag_with(purpose.tag, *item);
    input.push_back(item->shard);
    filled += result_bytes(*item);
    offsets.push_back(offsets.back() + (result_bytes(*item) / 64 + 1) * 64);
  }
  const auto outputs_in = [&, members = group->size()](const at::Tensor& memory) {
    std::vector<Message> outputs(members);
    for (size_t index = 0; index < batch.size(); ++index) {
      auto& item = *batch[index];
      const Hop& hop = hop_of(item);
      item.shard = memory.narrow(0, offsets[index], result_bytes(item))
                       .view(item.shard.scalar_type())
                       .view(hop.sizes);
      for (int64_t member = 0; member < members; ++member) {
        outputs[member].push_back(piece_of(item.shard, hop.received[member]));
      }
      ++item.next_hop;
    }
    return outputs;
  };
  pending_ = group->all_gather_to_read(purpose, input, offsets.back(), filled, outputs_in);
}

void Transfer::start(std::span<Item* const> batch) {
  if (suits_gather_to_read(batch)) {
    start_gather_to_read(batch);
    return;
  }
  const Hop& first = hop_of(*batch[0]);
  const auto& [group, axis] = batch[0]->move->grid->line(first.axes);
  const bool sends_pieces = first.kind == Kind::ReduceScatter || first.kind == Kind::AllToAll;
  const bool gets_pieces = first.kind == Kind::AllGather || first.kind == Kind::AllToAll;
  std::vector<Message> inputs(sends_pieces ? group->size() : 1);
  std::vector<Message> outputs(gets_pieces ? group->size() : 1);
  Purpose purpose{.axis = axis, .op = first.op};
  int64_t bytes = 0;
  for (auto* item : batch) {
    const Hop& hop = hop_of(*item);
    auto result =
        item->result.defined() ? item->result : at::empty(hop.sizes, item->shard.options());
    for (size_t member = 0; member < inputs.size(); ++member) {
      inputs[member].push_back(sends_pieces ? piece_of(item->shard, hop.sent[member])
                                            : item->shard);
    }
    for (size_t member = 0; member < outputs.size(); ++member) {
      outputs[member].push_back(gets_pieces ? writer_.target(result, hop.received[member])
                                            : result);
    }
    purpose.tag = tag_with(purpose.tag, *item);
    bytes += item->move->numel * result.element_size();
    item->shard = std::move(result);
    ++item->next_hop;
  }
  if (first.kind == Kind::AllReduce) {
    pending_ = group->all_reduce(purpose, std::move(inputs[0]), outputs[0]);
  } else if (first.kind == Kind::AllGather) {
    pending_ = group->all_gather(purpose, std::move(inputs[0]), outputs);
  } else if (first.kind == Kind::ReduceScatter) {
    pending_ = group->reduce_scatter(purpose, std::move(inputs), outputs[0]);
  } else {
    pending_ = group->all_to_all(purpose, bytes, std::move(inputs), outputs);
  }
}

std::vector<at::Tensor> Transfer::finish() {
  const at::AutoDispatchBelowADInplaceOrView guard;
  while (pending_) {
    std::exchange(pending_, nullptr)();
    writer_.finish();
    advance();
  }
  std::vector<at::Tensor> shards;
  shards.reserve(items_.size());
  for (auto& item : items_) {
    shards.push_back(std::move(item.shard));
  }
  return shards;
}

at::Tensor move_shard(const at::Tensor& shard, const MovePtr& move) {
  return move->hops.empty() ? shard : Transfer({{shard, move}}).finish()[0];
}

std::optional<Region> piece_between(const Spec& from, const Spec& to, int64_t sender,
                                    int64_t receiver) {
  const Grid& source = from.grid();
  const auto giving = source.coordinates_of(sender);
  const auto taking = to.grid().coordinates_of(receiver);
  const auto replica = source.coordinates_of(
      source.coordinates_of(receiver) ? receiver : source.ranks[receiver % source.ranks.size()]);
  if (!giving || !taking || !replica) {
    return std::nullopt;
  }
  for (size_t axis = 0; axis < source.ndim(); ++axis) {
    if (from.layout.axes[axis].is_replicated() && (*giving)[axis] != (*replica)[axis]) {
      return std::nullopt;
    }
  }
  auto common = intersect(from.layout.region(*giving), to.layout.region(*taking));
  return product(sizes_of(common)) > 0 ? std::optional(std::move(common)) : std::nullopt;
}

at::Tensor move_between_grids(const at::Tensor& shard, const Spec& from, const Spec& to) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const Grid& source = from.grid();
  const Grid& target = to.grid();
  auto result = shard.new_empty(to.local_sizes);
  if (!source.has_this_rank() && !target.has_this_rank()) {
    return result;
  }
  std::set<int64_t> everyone(source.ranks.begin(), source.ranks.end());
  everyone.insert(target.ranks.begin(), target.ranks.end());
  const int64_t self = source.world.rank();
  const auto nothing = shard.new_empty({0});
  std::vector<Message> inputs;
  std::vector<Message> outputs;
  PieceWriter writer;
  for (const int64_t peer : everyone) {
    const auto sent = piece_between(from, to, self, peer);
    const auto received = piece_between(from, to, peer, self);
    inputs.push_back({sent ? piece_of(shard, locate(*sent, from.region())) : nothing});
    outputs.push_back({received ? writer.target(result, locate(*received, to.region())) : nothing});
  }
  if (everyone.size() == 1) {
    return result.copy_(shard);
  }
  const Purpose purpose{
      .axis = "between meshes",
      .tag = mix(mix(source.id, from.layout.hash()), mix(target.id, to.layout.hash()))};
  group_of(source.world, {everyone.begin(), everyone.end()})
      .all_to_all(purpose, product(from.layout.sizes) * shard.element_size(), inputs, outputs)();
  writer.finish();
  return result;
}

}  // namespace tessera::detail
