#pragma once

#include <tessera/dtensor/comm/grid.h>

// Checks that a plain tensor is the same on all ranks, as it is taken to be.

namespace tessera::detail {

/// The same in any process that has the same shape, dtype and values.
uint64_t fingerprint(const at::Tensor& plain);
/// Throws on all of `ranks` unless their plain tensors are equal. `advice` ends the message.
void check_replicated(const at::Tensor& plain, Group& ranks, std::string_view what,
                      std::string_view advice);

/// The same over a whole grid, for the input of an op or a module.
void check_plain_input(const at::Tensor& plain, const Grid& grid, std::string_view user);

}  // namespace tessera::detail
