#include <ATen/ATen.h>

#include <tessera/dtensor/deferred_init.h>
#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/runtime/random.h>

namespace tessera {
namespace detail {
namespace {

bool is_random_initializer(const OpEntry& entry, const Stack& stack) {
  return (entry.name == "uniform_" || entry.name == "normal_") && stack.back().isNone();
}

bool is_deferred(const at::Tensor& tensor) {
  return state_of(tensor) != nullptr && state_of(tensor)->initializer;
}

/// A tensor that nothing else can see yet: a deferred one, or a new one with no views.
bool can_defer(const at::Tensor& tensor) {
  if (state_of(tensor) != nullptr) {
    return is_deferred(tensor);
  }
  return tensor.numel() >= kSmallestDeferred && tensor.is_contiguous() &&
         tensor.storage().use_count() == 1 && tensor.storage().nbytes() == tensor.nbytes();
}

void defer(const OpEntry& entry, Stack& stack, const DeviceMesh& mesh) {
  const auto self = std::exchange(stack[0], {}).toTensor();
  // One that is deferred already keeps its state, which shallow copies of it share.
  if (state_of(self) == nullptr) {
    // The memory that `empty` gave was never touched, and is freed here.
    rebind(self, wrap(c10::make_intrusive<TensorState>(
                     at::empty({0}, self.options()),
                     make_spec(mesh, replicated_layout(mesh, self.sizes())))));
  }
  const RandomState random{.fixed_key =
                               is_random_initializer(entry, stack) ? next_random_key() : 0};
  state_of(self)->initializer = [&entry, stack, random](const at::Tensor& target) {
    const ScopedValue as_recorded(random_state(), random);
    const at::AutoDispatchBelowADInplaceOrView guard;
    Stack arguments = stack;
    arguments[0] = target;
    run_by_rule(entry, arguments);
  };
  stack = {self};
}

}  // namespace

bool is_deferring() {
  return deferring_mesh != nullptr;
}

void run_deferring(const OpEntry& entry, Stack& stack) {
  const DeviceMesh& mesh = *deferring_mesh;
  const ScopedValue<const DeviceMesh*> paused(deferring_mesh, nullptr);
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard direct(keys.included_.remove(kDispatchKey),
                                                keys.excluded_);
  const bool initializes =
      is_random_initializer(entry, stack) || entry.name == "fill_.Scalar" || entry.name == "zero_";
  if (initializes && can_defer(stack[0].toTensor())) {
    defer(entry, stack, mesh);
  } else if (entry.name == "clone" && stack.back().isNone() && is_deferred(stack[0].toTensor())) {
    stack = {moved_to(stack[0].toTensor(), state_of(stack[0].toTensor())->spec)};
  } else if (has_distributed_operand(stack)) {
    entry.handler(entry, stack);
  } else {
    entry.op.callBoxed(&stack);
  }
}

}  // namespace detail

DeferredInit::DeferredInit(DeviceMesh mesh)
    : mesh_(std::move(mesh)),
      scope_(detail::deferring_mesh, &mesh_),
      intercept_(detail::kDispatchKey) {
  detail::install();
}

}  // namespace tessera
