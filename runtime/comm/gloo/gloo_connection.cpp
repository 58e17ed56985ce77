#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <tessera/runtime/comm/c10d_backend.h>
#include <tessera/runtime/job/sockets.h>
#include <tessera/runtime/support/signal_block.h>

namespace tessera::detail {

c10::intrusive_ptr<c10d::Backend> connect_gloo(const Membership& members) {
  using Gloo = c10d::ProcessGroupGloo;
  auto& job = Job::get();
  const SignalBlock quiet;
  // Gloo's own timeout closes all connections, which would make the waiting rank look like the
  // cause. So it gets about the longest that fits its 32 bits of milliseconds.
  auto options = Gloo::Options::create(std::chrono::days(20));
  options->threads = 1;
  options->devices.push_back(Gloo::createDeviceForHostname(job.address));
  // A connection of its own, since a store's client serves one thread at a time, even while it
  // waits.
  const auto store =
      c10::make_intrusive<c10d::PrefixStore>(members.key + "/gloo", job.store->clone());
  return c10::make_intrusive<Gloo>(store, members.index, members.ranks.size(), options);
}

}  // namespace tessera::detail
