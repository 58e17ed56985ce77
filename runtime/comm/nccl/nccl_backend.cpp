#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tessera/runtime/comm/c10d_backend.h>
#include <tessera/runtime/support/error.h>

#ifdef USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace tessera::detail {
namespace {

c10::intrusive_ptr<c10d::Backend> connect_nccl([[maybe_unused]] const Membership& members) {
#ifdef USE_C10D_NCCL
  using Nccl = c10d::ProcessGroupNCCL;
  // At normal priority a collective's blocks queue behind those of a large product, and all the
  // other ranks wait for them.
  auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
  // c10d's watchdog aborts whichever rank waited, so our own timeout, which finds the rank at
  // fault, must fire first.
  options->timeout = members.timeout + std::chrono::seconds(10);
  options->global_ranks_in_group.assign(members.ranks.begin(), members.ranks.end());
  // A connection of its own, since a store's client serves one thread at a time.
  const auto store =
      c10::make_intrusive<c10d::PrefixStore>(members.key + "/nccl", Job::get().store->clone());
  return c10::make_intrusive<Nccl>(store, members.index, members.ranks.size(), options);
#else
  fail("the nccl backend needs a LibTorch that is built with CUDA.");
#endif
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> (*connect_gpus)(const Membership& members) = connect_nccl;

std::unique_ptr<Backend> make_nccl_backend(const Membership& members, at::Device device,
                                           Backend& host) {
  return adapt_c10d(connect_gpus(members), members, device, host);
}

}  // namespace tessera::detail
