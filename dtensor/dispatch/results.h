#pragma once

#include <tessera/dtensor/dispatch/decision.h>
#include <tessera/dtensor/tensor/state.h>

namespace tessera::detail {

/// Makes distributed tensors of the new shards that a local op left on the stack.
void wrap_results(Decision& decision, Stack& stack);

/// The same for views of `base`, which share its count of writes.
void wrap_views(const Decision& decision, Stack& stack, const at::Tensor& base);

/// Lets the results of a view or cast of `source` be gathered through `source`'s own gatherer.
/// `arguments` are those of the op, without its operand.
void inherit_gatherer(const OpEntry& entry, const Stack& arguments, TensorState& source,
                      const Stack& results);

}  // namespace tessera::detail
