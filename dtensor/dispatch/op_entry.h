#pragma once

#include <tessera/dtensor/device_mesh.h>
#include <tessera/dtensor/rules/rule_data.h>

namespace tessera::detail {

using Stack = torch::jit::Stack;

/// How one overload is run when it meets a distributed tensor.
struct OpEntry {
  /// Replaces the op's arguments, which are all that the stack holds, with its results.
  using Handler = void (*)(const OpEntry& entry, Stack& stack);

  c10::OperatorHandle op;
  /// For example "add.Tensor".
  std::string name;
  Handler handler = nullptr;
  /// Empty if the op has no rule, and so takes the fallback: it runs on gathered inputs.
  RuleFunction rule;
  /// For an out= or in-place view op, the overload that returns the same as a new tensor.
  std::optional<c10::OperatorHandle> functional;
  bool is_view = false;
  /// Whether the rule may depend on floating-point arguments. If not, they stay out of the decision
  /// cache's key, since they may change every step, as a learning rate does.
  bool reads_numbers = true;
  /// Changes when the rule does, which retires its cached decisions.
  uint64_t id = 0;
};

/// Chooses the handler and the built-in rule of an op.
OpEntry make_entry(const c10::OperatorHandle& op);

bool has_distributed_operand(const Stack& stack);

/// Runs the op by its rule, or on gathered inputs if it has none.
void run_by_rule(const OpEntry& entry, Stack& stack);

/// Writes `result` to the `out=` argument of the op `name`.
void assign_out(std::string_view name, const at::Tensor& out, const at::Tensor& result);

/// Sets the handler of an op that `run_by_rule` alone does not serve, and says whether it did.
bool choose_variant_handler(OpEntry& entry);
bool choose_special_handler(OpEntry& entry);

/// A DeferredInit fills tensors of fewer elements at once.
constexpr int64_t kSmallestDeferred = 4096;

/// Whether this thread is under a DeferredInit. If so, `run_deferring` gets each op first.
bool is_deferring();
/// The mesh of that DeferredInit, or null. A trace sets it to null while it runs.
inline thread_local const DeviceMesh* deferring_mesh = nullptr;
void run_deferring(const OpEntry& entry, Stack& stack);

/// Throws unless "library::op" or "library::op.overload" exists.
c10::OperatorHandle find_op(std::string_view name);

/// Throws under a StrictMode. `what` completes "<op> needs ...".
void refuse_if_strict(const std::function<std::string()>& what);

}  // namespace tessera::detail
