#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <tessera/dtensor/comm/c10d_backend.h>

namespace tessera::detail {

std::unique_ptr<Backend> make_gloo_backend(const Membership& members) {
  using Gloo = c10d::ProcessGroupGloo;
  auto& job = Job::get();
  // Gloo's own rendezvous would not say who is missing.
  job.exchange(members.key + "/gloo-ready", members.ranks, "ready", members.timeout);
  auto options = Gloo::Options::create(members.timeout);
  if (const char* interface = std::getenv("GLOO_SOCKET_IFNAME")) {
    options->devices.push_back(Gloo::createDeviceForInterface(interface));
  } else if (job.local_size == job.size) {
    options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  } else {
    options->devices.push_back(Gloo::createDefaultDevice());
  }
  const auto store = c10::make_intrusive<c10d::PrefixStore>(members.key + "/gloo", job.store);
  return adapt_c10d(c10::make_intrusive<Gloo>(store, members.index, members.ranks.size(), options),
                    members, at::kCPU);
}

}  // namespace tessera::detail
