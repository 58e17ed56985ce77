#pragma once

#include <tessera/dtensor/tensor/state.h>

namespace tessera::detail {

/// Under FSDP a further micro-batch brings a whole, Partial gradient, and the parameter has only a
/// shard of the earlier ones. If that is so for `incoming`, this arranges for the shard to be added
/// to its place in the whole, which saves padding it to full size, and returns true.
bool accumulate_without_padding(const at::Tensor& parameter, const at::Tensor& incoming);

}  // namespace tessera::detail
