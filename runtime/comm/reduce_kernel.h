#pragma once

#include <span>

#include <c10/core/ScalarType.h>

#include <tessera/runtime/support/collective.h>

namespace tessera::detail {

/// Reduces two or more arrays of `bytes` bytes into `output`, in their order, so that every rank
/// gets the same bits. Half-precision values are accumulated in fp32. Max and Min keep NaN.
/// `output` may be one of the inputs.
void reduce_arrays(std::byte* output, std::span<const std::byte* const> inputs, int64_t bytes,
                   c10::ScalarType dtype, ReduceOp op);

}  // namespace tessera::detail
