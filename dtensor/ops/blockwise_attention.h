#pragma once

#include <tessera/dtensor/attention.h>

namespace tessera::detail {

/// `attend`, a block of queries at a time, against only the keys that the block can see. Backward
/// computes each block's weights again. The three tensors have equal heads and one dtype.
at::Tensor attend_blockwise(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const AttentionMask& mask, double dropout, double scale);

}  // namespace tessera::detail
