#include <ATen/ATen.h>

#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/hash.h>
#include <tessera/dtensor/support/values.h>
#include <tessera/dtensor/tensor/agreement.h>

namespace tessera::detail {

uint64_t fingerprint(const at::Tensor& plain) {
  const auto dense = dense_on_host(plain.detach());
  const uint64_t header = mix_all(static_cast<uint64_t>(dense.scalar_type()), dense.sizes());
  return mix_bytes(header, bytes_of(dense));
}

void check_replicated(const at::Tensor& plain, Group& ranks, std::string_view what,
                      std::string_view advice) {
  if (ranks.size() > 1) {
    const auto different = ranks.dissenters(fingerprint(plain));
    TESSERA_CHECK(different.empty(), "{} on {} differs from that on rank {}. {}", what,
                  name_ranks(different), ranks.ranks()[0], advice);
  }
}

void check_plain_input(const at::Tensor& plain, const Grid& grid, std::string_view user) {
  check_replicated(plain, *grid.line(grid.all_axes()).group,
                   fmt::format("{}{}a plain input", user, user.empty() ? "" : ": "),
                   "A plain tensor must be the same on every rank. Split a batch with "
                   "shard_batch, or declare each rank's part with from_local.");
}

}  // namespace tessera::detail
