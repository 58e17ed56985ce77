#pragma once

#include <string_view>

namespace tessera::detail {

/// Set while this thread computes only some rows of a batch, as a pipeline does in a micro-batch.
inline thread_local bool is_batch_split = false;

/// Throws, since the statistics that `user` takes would not be those of the whole batch.
[[noreturn]] void refuse_batch_norm(std::string_view user);

}  // namespace tessera::detail
