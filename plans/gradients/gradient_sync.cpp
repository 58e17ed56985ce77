#include <torch/csrc/autograd/engine.h>

#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/plans/gradient_sync.h>
#include <tessera/plans/gradients/accumulation.h>
#include <tessera/plans/gradients/gradient_memory.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/plans/hooks/gradient_hook.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/scoped_value.h>

// A parameter's `grad` always has the right value. All that happens here is that its layout
// changes: to the incoming gradient's, so that accumulation is local, and later to the parameter's.
namespace tessera {
namespace detail {
namespace {

using Slots = std::vector<std::shared_ptr<ParameterSlot>>;

constexpr std::string_view kOperation = "gradient sync";

/// A number that changes when the gradient is written. A distributed gradient does not use its
/// version, since gradients in one flat buffer share a version counter.
uint64_t count_writes(const at::Tensor& gradient) {
  auto* state = state_of(gradient);
  return state != nullptr ? state->owner().writes.by_ops() : version_of(gradient);
}

/// Reduces a set of gradients together along `axes`, towards their parameters' layouts. The
/// constructor starts the collectives, and `finish` installs the results.
class Reduction {
 public:
  Reduction(const Slots& slots, AxisMask axes) {
    std::vector<Transfer::Item> items;
    for (const auto& slot : slots) {
      const auto parameter = slot->tensor();
      if (!parameter.defined() || !parameter.grad().defined() || state_of(parameter) == nullptr) {
        continue;
      }
      auto& gradient = parameter.mutable_grad();
      const auto& home = gradient_spec(*state_of(parameter));
      const auto source = spec_on(gradient, home->mesh);
      if (gradient.requires_grad() || source->grid().id != home->grid().id) {
        const at::AutoGradMode differentiable(true);
        gradient = conform(gradient, home, kOperation);
      } else if (source->hash != home->hash || state_of(gradient) == nullptr) {
        auto layout = source->layout;
        for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
          layout.axes[axis] = (has_axis(axes, axis) ? home->layout : layout).axes[axis];
        }
        const auto shard =
            state_of(gradient) ? shard_on_device(*state_of(gradient)) : gradient.detach();
        items.push_back({shard, find_move(home->mesh, source->layout, layout), slot->identity});
        targets_.push_back({gradient, count_writes(gradient),
                            layout == home->layout ? home : make_spec(home->mesh, layout),
                            slot->has_new_gradient ? nullptr : home});
      }
    }
    transfer_.emplace(std::move(items));
  }

  void finish() {
    const at::AutoDispatchBelowADInplaceOrView guard;
    auto shards = transfer_.value().finish();
    for (size_t index = 0; index < shards.size(); ++index) {
      const auto& [gradient, writes, spec, home] = targets_[index];
      // A hook has written to the gradient since the reduction began, so this result is stale. The
      // gradient is still queued, and is reduced when the pass ends.
      if (count_writes(gradient) != writes) {
        continue;
      }
      // A slice of a larger gradient would keep all of it alive.
      const bool is_slice = shards[index].storage().nbytes() > shards[index].nbytes();
      const auto moved = wrap(is_slice ? shards[index].clone() : shards[index], spec);
      home ? relocate_gradient(gradient, moved, *home) : gradient.set_data(moved);
    }
  }

  /// Waits for the collectives and drops their results, leaving the gradients as they are.
  void abandon() { transfer_.value().finish(); }

 private:
  struct Target {
    at::Tensor gradient;
    uint64_t writes;
    SpecPtr spec;
    /// The parameter's spec. Null for a new gradient, whose memory may be a temporary of backward
    /// and need not be preserved.
    SpecPtr home;
  };

  std::vector<Target> targets_;
  std::optional<Transfer> transfer_;
};

/// A bucket's reduce-scatter, and what is to be summed along `axes` once it has ended.
struct Scatter {
  Reduction reduction;
  Slots to_sum;
  AxisMask axes;
};

AxisMask sharding_axes(const ParameterSlot& slot) {
  const auto parameter = slot.tensor();
  const auto* state = parameter.defined() ? state_of(parameter) : nullptr;
  return state != nullptr ? gradient_spec(*state)->layout.axes_where(&AxisState::is_cut) : 0;
}

/// A frozen or unused parameter, for which its bucket must not wait.
bool is_outside_this_pass(const std::weak_ptr<ParameterSlot>& member) {
  const auto slot = member.lock();
  const auto parameter = slot ? slot->tensor() : at::Tensor();
  return !parameter.defined() ||
         !torch::autograd::get_current_graph_task_nodes_in_graph()->contains(
             torch::autograd::impl::try_get_grad_accumulator(parameter).get());
}

bool lies_within(const Grid& inner, const Grid& outer) {
  return &WorldState::of(inner.world) == &WorldState::of(outer.world) &&
         std::ranges::all_of(
             inner.ranks, [&](int64_t rank) { return std::ranges::count(outer.ranks, rank) > 0; });
}

}  // namespace

/// Reduces the gradients of one world's parameters.
class GradientSync : public std::enable_shared_from_this<GradientSync> {
 public:
  void before_accumulation(const std::shared_ptr<ParameterSlot>& slot, const at::Tensor& incoming) {
    const std::scoped_lock lock(mutex_);
    if (const int pass = torch::autograd::get_current_graph_task_id(); pass != pass_) {
      // A reduction is still running only after an exception or in a nested pass. Drop its result,
      // since its gradients may have been zeroed meanwhile.
      if (auto scatter = std::exchange(scattering_, std::nullopt)) {
        scatter->reduction.abandon();
      }
      if (auto sum = std::exchange(summing_, std::nullopt)) {
        sum->abandon();
      }
      reset_buckets();
      reached_.clear();
      pass_ = pass;
      torch::autograd::Engine::get_default_engine().queue_callback(
          [self = shared_from_this()] { self->after_backward(); });
    }
    if (!std::exchange(slot->is_queued, true)) {
      queued_.push_back(slot);
    }
    const auto parameter = slot->tensor();
    const auto* state = state_of(parameter);
    if (state == nullptr) {
      return;
    }
    const auto& home = *gradient_spec(*state);
    if (reached_.try_emplace(home.grid().id, MeshState::of(home.mesh).grid).second) {
      settle_after_backward(home.mesh);
    }
    const auto& existing = parameter.grad();
    slot->has_new_gradient = !existing.defined();
    if (!existing.defined() || existing.requires_grad() || !incoming.defined() ||
        state_of(incoming) == nullptr || accumulate_without_padding(parameter, incoming)) {
      return;
    }
    const auto& wanted = *state_of(incoming)->spec;
    const auto present = spec_on(existing, wanted.mesh);
    if (present->grid().id != wanted.grid().id) {
      return;
    }
    if (present->layout != wanted.layout &&
        !find_move(wanted.mesh, present->layout, wanted.layout)->communicates()) {
      relocate_gradient(existing, moved_to(existing, make_spec(wanted.mesh, wanted.layout)), home);
    } else if (present->marks.is_offloaded && !wanted.marks.is_offloaded) {
      relocate_gradient(existing, moved_to(existing, make_spec(present->mesh, present->layout)),
                        home);
    }
  }

  void after_accumulation(const ParameterSlot& slot) {
    const std::scoped_lock lock(mutex_);
    if (!slot.bucket || slot.bucket->axes == 0 || sync_pauses > 0) {
      return;
    }
    auto& bucket = *slot.bucket;
    if (bucket.arrived == 0) {
      bucket.arrived = std::ranges::count_if(bucket.members, is_outside_this_pass);
    }
    if (++bucket.arrived == bucket.members.size()) {
      Slots members;
      for (const auto& member : bucket.members) {
        if (auto alive = member.lock()) {
          members.push_back(std::move(alive));
        }
      }
      const ScopedValue op(Recording::op, kOperation);
      start_bucket(members, bucket.axes);
    }
  }

  void finish(const Grid& grid) {
    const std::scoped_lock lock(mutex_);
    const ScopedValue op(Recording::op, kOperation);
    reduce_queued([&](const Grid& other) { return other.id == grid.id; });
  }

  void add_callback(AfterBackward callback) {
    const std::scoped_lock lock(mutex_);
    callbacks_.push_back(std::move(callback));
  }

 private:
  void after_backward() {
    const std::scoped_lock lock(mutex_);
    const ScopedValue op(Recording::op, kOperation);
    pass_ = -1;
    finish_scatter();
    finish_sum();
    reset_buckets();
    const IsInPass is_in_pass = [reached = std::exchange(reached_, {})](const Grid& grid) {
      return reached.contains(grid.id) || std::ranges::any_of(reached, [&](const auto& entry) {
               return lies_within(grid, *entry.second);
             });
    };
    for (const auto& callback : callbacks_) {
      callback(is_in_pass);
    }
    reduce_queued(is_in_pass);
  }

  void reduce_queued(const IsInPass& is_in_pass) {
    if (sync_pauses > 0) {
      return;
    }
    Slots slots;
    for (auto& slot : std::exchange(queued_, {})) {
      const auto* state = state_of(slot->tensor());
      slot->is_queued = state != nullptr && !is_in_pass(state->spec->grid());
      (slot->is_queued ? queued_ : slots).push_back(std::move(slot));
    }
    Reduction(slots, ~AxisMask{0}).finish();
  }

  /// A bucket is reduce-scattered while backward computes the next one, and then summed over its
  /// replicas, which are often on other hosts, while backward computes the one after that.
  void start_bucket(const Slots& members, AxisMask axes) {
    finish_scatter();
    Slots sharded;
    AxisMask sharding = 0;
    for (const auto& slot : members) {
      if (const AxisMask own = sharding_axes(*slot) & axes; own != 0) {
        sharded.push_back(slot);
        sharding |= own;
      }
    }
    if (sharded.empty()) {
      start_sum(members, axes);
    } else {
      const bool needs_sum = sharding != axes || sharded.size() < members.size();
      scattering_ = Scatter{Reduction(sharded, sharding), needs_sum ? members : Slots(), axes};
    }
  }

  void finish_scatter() {
    if (auto scatter = std::exchange(scattering_, std::nullopt)) {
      scatter->reduction.finish();
      if (!scatter->to_sum.empty()) {
        start_sum(scatter->to_sum, scatter->axes);
      }
    }
  }

  void start_sum(const Slots& members, AxisMask axes) {
    finish_sum();
    summing_.emplace(members, axes);
  }

  void finish_sum() {
    if (auto sum = std::exchange(summing_, std::nullopt)) {
      sum->finish();
    }
  }

  void reset_buckets() const {
    for (const auto& slot : queued_) {
      if (slot->bucket) {
        slot->bucket->arrived = 0;
      }
    }
  }

  std::mutex mutex_;
  std::vector<AfterBackward> callbacks_;
  int pass_ = -1;
  /// The parameters whose gradients may not be in their final layout.
  Slots queued_;
  /// The grids of this pass's parameters, by id.
  std::map<uint64_t, std::shared_ptr<const Grid>> reached_;
  std::optional<Scatter> scattering_;
  std::optional<Reduction> summing_;
};

namespace {

struct AfterAccumulation final : torch::autograd::PostAccumulateGradHook {
  explicit AfterAccumulation(std::shared_ptr<ParameterSlot> slot) : slot(std::move(slot)) {}
  void operator()(const at::Tensor& /*parameter*/) override {
    if (const auto sync = slot->sync.lock()) {
      sync->after_accumulation(*slot);
    }
  }
  std::shared_ptr<ParameterSlot> slot;
};

}  // namespace

void install_gradient_hooks(const at::Tensor& parameter,
                            const std::shared_ptr<ParameterSlot>& slot) {
  before_each_gradient(parameter, [slot](const at::Tensor& gradient) {
    if (const auto sync = slot->sync.lock()) {
      sync->before_accumulation(slot, gradient);
    }
  });
  torch::autograd::impl::set_post_acc_grad_hooks(parameter,
                                                 std::make_unique<AfterAccumulation>(slot));
}

std::shared_ptr<GradientSync> gradient_sync_of(const World& world) {
  return part_of<GradientSync>(world);
}

void finish_gradient_sync(const DeviceMesh& mesh) {
  gradient_sync_of(mesh.world())->finish(grid_of(mesh));
}

void after_each_backward(const World& world, AfterBackward callback) {
  gradient_sync_of(world)->add_callback(std::move(callback));
}

}  // namespace detail

NoGradientSync::NoGradientSync() {
  ++detail::sync_pauses;
}

NoGradientSync::~NoGradientSync() {
  --detail::sync_pauses;
}

}  // namespace tessera
