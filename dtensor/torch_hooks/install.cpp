#include <c10/core/AutogradState.h>
#include <c10/core/RefcountedDeleter.h>

#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/dispatch/local_code.h>
#include <tessera/dtensor/dispatch/op_observer.h>
#include <tessera/dtensor/dispatch/shapes_only.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/dtensor/torch_hooks/kernels.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/memory_meter.h>
#include <tessera/runtime/support/scoped_value.h>

/// `is_alias_of` asks this of any two storages that are not the same. LibTorch's own definition
/// reads their pointers, which a distributed tensor's storage refuses, so the linker takes this one
/// in its place. For other storages the answer is the same.
///
/// It must stay in this file. A linker takes from a static library only the objects that a program
/// refers to, and every program that makes a distributed tensor calls `install`.
bool c10::isSharedStorageAlias(const Storage& storage0, const Storage& storage1) {
  const auto shared_block = [](const Storage& storage) -> void* {
    const auto& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    return pointer.get_deleter() == &refcounted_deleter ? pointer.get_context() : nullptr;
  };
  return shared_block(storage0) != nullptr && shared_block(storage0) == shared_block(storage1);
}

namespace tessera::detail {
namespace {

using Key = c10::DispatchKey;

void run_entry(const OpEntry& entry, c10::DispatchKeySet keys, Stack& stack) {
  const size_t arguments = entry.op.schema().arguments().size();
  if (stack.size() > arguments) {
    Stack own = torch::jit::pop(stack, arguments);
    run_entry(entry, keys, own);
    std::ranges::move(own, std::back_inserter(stack));
    return;
  }
  if (const auto* observer = op_observer) {
    const ScopedValue<const OpObserver*> paused(op_observer, nullptr);
    (*observer)(entry, stack);
    return;
  }
  if (skips_values && !is_deferring() && !has_distributed_operand(stack)) {
    run_on_shapes(entry, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kDispatchKey),
                  stack);
    return;
  }
  // Both flags are per thread. Without replay, autograd rebuilds views with as_strided. With a
  // thread for the GPU, timing would decide the order of backward's collectives.
  auto& autograd = c10::AutogradState::get_tls_state();
  autograd.set_view_replay_enabled(true);
  autograd.set_multithreading_enabled(false);
  const at::AutoDispatchBelowADInplaceOrView guard;
  const ScopedValue<std::string_view> op(Recording::op,
                                         Recording::op.empty() ? entry.name : Recording::op);
  if (!run_as_local_code(entry, stack)) {
    (is_deferring() ? run_deferring : entry.handler)(entry, stack);
  }
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const OpEntry& entry) : entry_(entry) {}
  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet keys, Stack* stack) {
    run_entry(entry_, keys, *stack);
  }

 private:
  const OpEntry& entry_;
};

/// Whether the op is composite on every device. It then needs no kernel, since ours get its parts.
bool decomposes_itself(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(Key::CPU) && !op.hasKernelForDispatchKey(Key::CUDA) &&
         !op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd);
}

/// Never destroyed, so that kernels outlive every tensor.
class Registry {
 public:
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  OpEntry& entry_for(const c10::OperatorHandle& op) {
    const std::scoped_lock lock(mutex_);
    auto& entry = entries_[c10::toString(op.operator_name())];
    if (!entry) {
      entry = std::make_unique<OpEntry>(make_entry(op));
      handles_.push_back(c10::Dispatcher::singleton().registerImpl(
          op.operator_name(), kDispatchKey,
          c10::KernelFunction::makeFromBoxedKernel(
              c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(*entry))),
          std::nullopt, nullptr, "tessera"));
    }
    return *entry;
  }

  std::vector<const OpEntry*> entries() {
    const std::scoped_lock lock(mutex_);
    std::vector<const OpEntry*> all;
    for (const auto& [name, entry] : entries_) {
      all.push_back(entry.get());
    }
    return all;
  }

 private:
  /// Each op needs a kernel of its own, since a fallback loses to CompositeExplicitAutograd ones.
  /// The fallback is for ops that are defined later.
  Registry() {
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getAllOpNames()) {
      if (const auto op = dispatcher.findSchema(name); op && !decomposes_itself(*op)) {
        entry_for(*op);
      }
    }
    handles_.push_back(dispatcher.registerFallback(
        kDispatchKey, c10::KernelFunction::makeFromBoxedFunction<&run_unlisted>(), "tessera"));
  }

  static void run_unlisted(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    run_entry(get().entry_for(op), keys, *stack);
  }

  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<OpEntry>> entries_;
  std::vector<c10::RegistrationHandleRAII> handles_;
};

}  // namespace

void install() {
  [[maybe_unused]] static const bool installed = [] {
    Registry::get();
    install_interceptors();
    install_memory_readers();
    install_parameter_data();
    return true;
  }();
}

OpEntry& installed_entry(const c10::OperatorHandle& op) {
  return Registry::get().entry_for(op);
}

std::vector<const OpEntry*> installed_entries() {
  return Registry::get().entries();
}

}  // namespace tessera::detail
