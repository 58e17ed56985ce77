#pragma once

#include <functional>

#include <tessera/runtime/support/pieces.h>

// This rank's part of a tensor, distributed or plain, for code that loads and saves.
namespace tessera::detail {

/// Replaces the tensor's values. `source` is given the region that this rank holds, and returns
/// those elements in row-major order. A deferred tensor is never initialised.
void overwrite(const at::Tensor& tensor, const std::function<at::Tensor(const Region&)>& source);

/// The shard, or a plain tensor itself, without autograd history.
at::Tensor local_values(const at::Tensor& tensor);
/// Must follow a write to `local_values`.
void mark_written(const at::Tensor& tensor);

}  // namespace tessera::detail
