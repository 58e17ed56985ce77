#pragma once

#include <tessera/dtensor/rules/operands.h>
#include <tessera/dtensor/tensor/state.h>

// Ops that no rule can keep sharded, because of how LibTorch builds them or their gradients.
namespace tessera::detail {

/// Returns the op's results, or none to leave the call to the next interceptor, or to LibTorch.
using Interceptor = std::function<Tensors(const BoundCall& call)>;

/// Passes `interceptor` each call of "aten::`name`" that would reach our kernel. It runs above
/// autograd, before a composite op is decomposed and before its gradient is recorded.
void intercept(const std::string& name, Interceptor interceptor);
/// The same for the layers above, which call it after `install`. `interceptor` goes before any
/// others of the op. No other thread may be running that op.
void intercept_first(const std::string& name, Interceptor interceptor);

/// The sharding that ops see: the tensor's layout, with Partial and storage-only axes replicated.
inline Layout lasting_cuts(const at::Tensor& tensor) {
  const auto& spec = *state_of(tensor)->spec;
  return spec.layout.reduced().replicated_on(spec.marks.storage);
}

/// Zeros that take no memory, with the dtype and device of `like`.
at::Tensor broadcast_zero(at::IntArrayRef sizes, const at::Tensor& like);

/// Whether all the distributed operands lie on the grid of `leader`.
bool is_on_one_grid(const OpCall& call, const Spec& leader);

void intercept_bags();
void intercept_batch_norms();
void intercept_cut_gradients();
void intercept_masks();
void intercept_recurrences();
void intercept_scatters();
void intercept_sharded_sequences();

}  // namespace tessera::detail
