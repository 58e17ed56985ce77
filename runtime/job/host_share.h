#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera::detail {

/// What a rank has of its host. Launchers may bind each to cores and GPUs of its own.
struct HostShare {
  /// The fewest cores that any rank of the host has. By default all use that many threads, since
  /// the rounding of long sums depends on the thread count. A core that n ranks may use counts as
  /// 1/n.
  double cores = 1;
  /// How many ranks see the same GPUs as this one, and its place among them.
  int64_t gpu_users = 1;
  int64_t gpu_user = 0;
};

/// A "1" or "0" for each core, by whether this process may use it, a space, and the GPUs it sees.
std::string view_of_host();
/// This rank's share, from the `view_of_host` of every rank on the host. `own` indexes its view.
HostShare share_of_host(const std::vector<std::string>& views, size_t own);

}  // namespace tessera::detail
