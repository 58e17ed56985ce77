#include <c10/core/AutogradState.h>

#include <tessera/dtensor/dispatch/local_code.h>
#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/dispatch/shapes_only.h>
#include <tessera/dtensor/registry.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/rules/signature.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/memory_meter.h>
#include <tessera/runtime/support/scoped_value.h>
#include <tessera/runtime/support/text.h>

namespace tessera {
namespace detail {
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

bool returns_view(const c10::FunctionSchema& schema) {
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias != nullptr && !schema.is_mutable()) || schema.name() == "aten::_unsafe_view" ||
         schema.name().starts_with("aten::unsafe_split");
}

OpEntry make_entry(const c10::OperatorHandle& op) {
  static std::atomic<uint64_t> entries = 0;
  const auto& schema = op.schema();
  OpEntry entry{.op = op, .name = c10::toString(op.operator_name()), .id = mix(0, ++entries)};
  entry.is_view = returns_view(schema);
  entry.reads_numbers = !op.hasTag(at::Tag::pointwise);
  if (entry.name.starts_with("aten::")) {
    entry.name.erase(0, std::strlen("aten::"));
    const auto* rule = RuleTable::builtin().find(base_name(schema.name()));
    const auto takes_tensor = [](const c10::Argument& argument) {
      return !argument.is_out() && argument.type()->str().starts_with("Tensor");
    };
    if (rule != nullptr && std::ranges::any_of(schema.arguments(), takes_tensor)) {
      entry.rule = *rule;
    }
    if (choose_special_handler(entry) || choose_variant_handler(entry)) {
      return entry;
    }
  }
  entry.handler = run_by_rule;
  return entry;
}

/// Ops that LibTorch makes of other ops everywhere arrive here as those.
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

  std::vector<std::string> names_with_rules() {
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> names;
    for (const auto& [name, entry] : entries_) {
      if (entry->rule) {
        names.push_back(name);
      }
    }
    return names;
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

void install_kernels() {
  Registry::get();
}

}  // namespace detail

void register_rule(std::string_view op, const Rule& rule) {
  register_rule(op, [rule](const OpCall&) { return rule; });
}

void register_rule(std::string_view op, RuleFunction rule) {
  auto& entry = detail::Registry::get().entry_for(detail::find_op(op));
  entry.rule = [rule = std::move(rule)](const OpCall& call) {
    auto made = rule(call);
    detail::Signature::check_names(detail::RuleData::of(made), call.schema());
    return made;
  };
  entry.handler = detail::run_by_rule;
  entry.reads_numbers = true;
  entry.id = detail::mix(entry.id, 1);
}

c10::OperatorHandle detail::find_op(std::string_view name) {
  const auto parts = split(name, '.');
  const auto op =
      c10::Dispatcher::singleton().findSchema({parts[0], parts.size() > 1 ? parts[1] : ""});
  if (!op) {
    fail("there is no op \"{}\". Name one as \"library::op\" or \"library::op.overload\".", name);
  }
  return *op;
}

std::vector<std::string> ops_with_rules() {
  return detail::Registry::get().names_with_rules();
}

}  // namespace tessera
