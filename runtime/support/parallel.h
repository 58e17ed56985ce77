#pragma once

#include <cstdint>

#include <c10/util/FunctionRef.h>

namespace tessera::detail {

/// Runs tasks 0 to `count` - 1 on LibTorch's threads, each thread an equal run of them.
void for_each_task(int64_t count, c10::function_ref<void(int64_t task)> run);

}  // namespace tessera::detail
