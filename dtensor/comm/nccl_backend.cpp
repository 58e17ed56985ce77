#include <tessera/dtensor/comm/c10d_backend.h>
#include <tessera/dtensor/support/error.h>

#ifdef USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace tessera::detail {

std::unique_ptr<Backend> make_nccl_backend([[maybe_unused]] const Membership& members,
                                           [[maybe_unused]] at::Device device,
                                           [[maybe_unused]] Backend& host) {
#ifdef USE_C10D_NCCL
  using Nccl = c10d::ProcessGroupNCCL;
  auto options = Nccl::Options::create();
  // Its watchdog aborts whichever rank waited, so ours, which finds the cause, must fire first.
  options->timeout = members.timeout + std::chrono::seconds(10);
  options->global_ranks_in_group.assign(members.ranks.begin(), members.ranks.end());
  // A connection of its own, since a store's client serves one thread at a time.
  const auto store =
      c10::make_intrusive<c10d::PrefixStore>(members.key + "/nccl", Job::get().store->clone());
  return adapt_c10d(c10::make_intrusive<Nccl>(store, members.index, members.ranks.size(), options),
                    members, device, host);
#else
  fail("the nccl backend needs a LibTorch that is built with CUDA.");
#endif
}

}  // namespace tessera::detail
