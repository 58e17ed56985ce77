#pragma once

#include <tessera/runtime/comm/backend.h>

namespace c10d {
class Backend;
}

namespace tessera::detail {

/// Runs our collectives on one of c10d's backends, through flat buffers on `device`. The members
/// first compare their calls through `host`, which must outlive the result.
std::unique_ptr<Backend> adapt_c10d(c10::intrusive_ptr<c10d::Backend> backend,
                                    const Membership& members, at::Device device, Backend& host);

/// c10d's Gloo backend among the members. It blocks until all have called it, and never times out.
c10::intrusive_ptr<c10d::Backend> connect_gloo(const Membership& members);

/// What connects the members' GPUs: NCCL, unless a test that simulates them has put its own here.
extern c10::intrusive_ptr<c10d::Backend> (*connect_gpus)(const Membership& members);

}  // namespace tessera::detail
