#pragma once

#include <tessera/dtensor/comm/backend.h>

namespace c10d {
class Backend;
}

namespace tessera::detail {

/// Runs our collectives on one of c10d's backends, through flat buffers on `device`.
/// On the CPU, ranks compare their calls first. On a GPU that would stall the host, so they do not.
std::unique_ptr<Backend> adapt_c10d(c10::intrusive_ptr<c10d::Backend> backend,
                                    const Membership& members, at::Device device);

}  // namespace tessera::detail
