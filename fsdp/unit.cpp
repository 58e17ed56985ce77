#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/fsdp/unit.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/batched_copy.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {

/// Tracks which of a grid's units are gathered, and prefetches the next. It depends only on the
/// order of ops, so every rank of the grid starts the same all-gathers.
struct Unit::GatherOrder {
  /// The GatherOrder of each grid of one world.
  struct OfWorld {
    /// The callback may capture `this`: the world owns this object, and a backward pass keeps alive
    /// the worlds that it reaches.
    explicit OfWorld(const World& world) {
      after_each_backward(world, [this](const IsInPass& is_in_pass) { end_pass(is_in_pass); });
    }

    std::shared_ptr<GatherOrder> of(const std::shared_ptr<const Grid>& grid) {
      const std::scoped_lock lock(mutex);
      std::erase_if(by_grid, [](const auto& entry) { return entry.second.expired(); });
      auto order = by_grid[grid->id].lock();
      if (!order) {
        by_grid[grid->id] = order = std::make_shared<GatherOrder>(grid);
      }
      return order;
    }

    void end_pass(const IsInPass& is_in_pass) {
      const std::scoped_lock lock(mutex);
      for (const auto& [id, entry] : by_grid) {
        if (const auto order = entry.lock(); order && is_in_pass(*order->grid)) {
          order->end_pass();
        }
      }
    }

    std::mutex mutex;
    std::map<uint64_t, std::weak_ptr<GatherOrder>> by_grid;
  };

  void use(const std::shared_ptr<Unit>& unit) {
    const auto last = current.lock();
    if (last == unit) {
      return;
    }
    if (last) {
      last->successors_[previous] = unit;
    }
    previous = std::exchange(current, unit);
    const auto found = unit->successors_.find(previous);
    const auto next = found != unit->successors_.end() ? found->second.lock() : nullptr;
    // If the next unit is not known, keep the last one: backward starts where forward ended.
    const auto spare = next ? next : last;
    std::erase_if(gathered, [&](const std::weak_ptr<Unit>& entry) {
      const auto other = entry.lock();
      if (other && other != unit && other != spare && other->reshards_after_forward_ &&
          !other->is_held_) {
        other->release();
      }
      return !other || !other->is_gathered_;
    });
    unit->start();
    unit->finish();
    if (next) {
      next->start();
    }
  }

  void end_pass() {
    const std::scoped_lock lock(mutex);
    if (const auto last = current.lock()) {
      last->successors_.erase(previous);
    }
    current.reset();
    previous.reset();
    for (const auto& entry : std::exchange(gathered, {})) {
      if (const auto unit = entry.lock(); unit && !unit->is_held_) {
        unit->release();
      }
    }
  }

  std::shared_ptr<const Grid> grid;
  std::mutex mutex;
  std::weak_ptr<Unit> previous;
  std::weak_ptr<Unit> current;
  std::vector<std::weak_ptr<Unit>> gathered;
};

Unit::Unit(const DeviceMesh& mesh, bool reshards_after_forward)
    : order_(part_of<GatherOrder::OfWorld>(mesh.world())->of(MeshState::of(mesh).grid)),
      reshards_after_forward_(reshards_after_forward) {}

void Unit::add(TensorState& parameter, uint64_t identity) {
  const auto& spec = *parameter.spec;
  if (spec.marks.storage != 0) {
    const auto whole = gathered_spec(spec);
    places_[&parameter] = members_.size();
    members_.push_back({c10::weak_intrusive_ptr<TensorState>(parameter.retained()),
                        parameter.parameter.get(), identity, whole,
                        find_move(spec.mesh, spec.layout, whole->layout),
                        parameter.local.scalar_type()});
    parameter.parameter->gatherer = parameter.gatherer = shared_from_this();
  }
}

void Unit::replace(const ParameterRecord& parameter, TensorState& next) {
  const std::scoped_lock lock(order_->mutex);
  release();
  const auto member = std::ranges::find(members_, &parameter, &Member::record);
  if (const auto earlier = member->parameter.lock()) {
    earlier->gatherer.reset();
  }
  places_.erase(member->parameter._unsafe_get_target());
  places_[&next] = member - members_.begin();
  member->parameter = c10::weak_intrusive_ptr<TensorState>(next.retained());
  member->dtype = next.local.scalar_type();
  member->needs_stored_dtype = false;
  next.gatherer = shared_from_this();
}

at::Tensor Unit::gather(TensorState& state, at::ScalarType dtype) {
  const std::scoped_lock lock(order_->mutex);
  auto& member = members_[places_.at(&state)];
  const auto stored = state.local.scalar_type();
  member.needs_stored_dtype |= c10::elementSize(dtype) >= c10::elementSize(stored);
  member.dtype = member.needs_stored_dtype ? stored : dtype;
  if (is_gathered_ && member.exposed_values && member.exposed_values != fingerprint(state.local)) {
    state.writes.add_unseen();
    may_be_stale = true;
  }
  order_->use(shared_from_this());
  // Gather again if any parameter of the unit has changed, not just this one: a rank whose shard of
  // this one is empty may not have seen it change.
  start();
  finish();
  const auto held = member.gathered.scalar_type();
  return held == dtype || held == stored ? member.gathered.to(dtype) : at::Tensor();
}

void Unit::expose(const TensorState& state) {
  const std::scoped_lock lock(order_->mutex);
  may_be_stale = true;
  auto& member = members_[places_.at(&state)];
  if (!member.exposed_values && state.local.is_cpu()) {
    member.exposed_values = fingerprint(state.local);
  }
}

void Unit::unshard() {
  const std::scoped_lock lock(order_->mutex);
  is_held_ = true;
  start();
  finish();
}

void Unit::reshard() {
  const std::scoped_lock lock(order_->mutex);
  is_held_ = false;
  release();
  // Count each parameter as written. Its casts are gathered from it, and a write through a raw
  // pointer does not raise its version.
  for (const auto& member : members_) {
    if (const auto parameter = member.parameter.lock()) {
      parameter->writes.add_unseen();
    }
  }
}

bool Unit::is_current() {
  if (!is_gathered_ || !may_be_stale) {
    return is_gathered_;
  }
  bool may_change = false;
  for (const auto& member : members_) {
    if (const auto parameter = member.parameter.lock()) {
      if (parameter->changes() != member.changes) {
        return false;
      }
      may_change |= parameter->writes.may_rise();
    }
  }
  // Skip this scan while no write can go unnoticed, or each use of a parameter would check all the
  // others.
  may_be_stale = may_change;
  return true;
}

void Unit::start() {
  if (is_current()) {
    return;
  }
  if (!is_gathered_) {
    order_->gathered.push_back(weak_from_this());
  }
  release();
  const ScopedValue<std::string_view> op(Recording::op, "fully_shard");
  const at::AutoDispatchBelowADInplaceOrView guard;
  std::vector<Transfer::Item> items;
  BatchedCopy casts;
  for (auto& member : members_) {
    if (const auto parameter = member.parameter.lock()) {
      auto shard = shard_on_device(*parameter);
      if (shard.scalar_type() != member.dtype) {
        const auto stored = std::exchange(shard, at::empty_like(shard, member.dtype));
        casts.add(shard, stored);
      }
      // Shared memory is kept for reuse, which suits only copies that are soon freed.
      items.push_back({std::move(shard), member.move, member.identity,
                       /*is_only_read=*/reshards_after_forward_ && !is_held_});
      member.changes = parameter->changes();
      if (member.exposed_values) {
        member.exposed_values = fingerprint(parameter->local);
      }
      member.is_requested = true;
    }
  }
  casts.finish();
  transfer_.emplace(std::move(items));
  is_gathered_ = true;
}

void Unit::finish() {
  if (auto transfer = std::exchange(transfer_, std::nullopt)) {
    const auto shards = transfer->finish();
    auto next = shards.begin();
    for (auto& member : members_) {
      if (std::exchange(member.is_requested, false)) {
        member.gathered = wrap(*next++, member.whole);
      }
    }
  }
}

void Unit::release() {
  finish();
  is_gathered_ = false;
  for (auto& member : members_) {
    member.gathered.reset();
  }
}

}  // namespace tessera::detail
