#pragma once

#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/comm/claims.h>

// Checks that what counts as replicated really is the same on all ranks.

namespace tessera::detail {

/// A hash of a plain tensor's shape, dtype and values, which is the same in every process. Zero in
/// a dry run, whose tensors have no values to read.
uint64_t fingerprint(const at::Tensor& plain);
/// At most `most` elements of a plain tensor, spread over all of it, on the tensor's device.
at::Tensor sample_of(const at::Tensor& plain, int64_t most);

/// Throws on all of `ranks` unless their plain tensors are equal. `advice` ends the message.
void check_replicated(const at::Tensor& plain, Group& ranks, std::string_view what,
                      std::string_view advice);
/// The same over a whole grid, for the input of an op or a module.
void check_plain_input(const at::Tensor& plain, const Grid& grid, std::string_view user);

// The functions below work with claims. A claim is a hash that must be equal on all ranks. Making
// one sends nothing: the ranks compare it in their next collective. A claim made during a backward
// pass is settled (compared) when that pass ends, at the latest.

/// Claims that all ranks have this `value`. An error names the op and the module that are running.
void claim_value(const DeviceMesh& mesh, Claim::Kind kind, uint64_t value,
                 bool is_made_by_all = false);
/// Claims that every rank has this plain tensor. A large one is sampled, and one on a GPU is read
/// only after the next backward pass, so that the host does not wait for it.
void claim_plain(const DeviceMesh& mesh, const at::Tensor& plain);
/// Claims that ranks which hold the same part of a tensor have the same values in it.
void claim_replicas(TensorState& state, std::string_view name, bool is_made_by_all = true);

/// Called in a backward pass. When it ends, no claim on the grid of `mesh` is left pending.
void settle_after_backward(const DeviceMesh& mesh);
/// Compares all pending claims on the grid of `mesh` now. Every rank of it must call this.
void settle_now(const DeviceMesh& mesh);
/// While this is positive, the thread's backward passes must not communicate, and so they leave
/// their claims pending.
inline thread_local int sync_pauses = 0;

}  // namespace tessera::detail
