#pragma once

#include <tessera/dtensor/rules/operands.h>
#include <tessera/dtensor/rules/rule_data.h>

// Helpers for the rules of ops that take indices into a dim that may be sharded.
namespace tessera::detail {

/// Labels of index dims start here, apart from those of the indexed tensor.
constexpr int kIndexLabel = 100;

Labels index_labels(int64_t ndim);

/// The tensors in the call's list of indices.
std::vector<Operand> listed_indices(const OpCall& call);

/// For each global index along a dim of `size`, its place in `held`, or -1.
/// An index outside the dim is an error on every rank that has it.
at::Tensor local_positions(const at::Tensor& global, const Intervals& held, int64_t size);
/// The same in a local kernel, along a dim of the argument `name`.
at::Tensor local_positions(const OpCall& local, std::string_view name, int64_t dim,
                           const at::Tensor& global);

/// Ends the local kernel of an op that writes into `self`. An empty shard has no index to write at.
void run_unless_empty(OpCall& local);

}  // namespace tessera::detail
