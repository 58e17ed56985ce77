#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera::detail {

/// What a rank has of its host. Launchers may bind each to cores and GPUs of its own.
struct HostShare {
  /// The fewest that any rank has, since long sums depend on the number of threads. A core that
  /// several ranks may use counts in part.
  double cores = 1;
  /// How many ranks see the same GPUs as this one, and its place among them.
  int64_t gpu_users = 1;
  int64_t gpu_user = 0;
};

/// A "1" or "0" for each core, by whether this process may use it, a space, and the GPUs it sees.
std::string view_of_host();
/// From the views of all the ranks on a host.
HostShare share_of_host(const std::vector<std::string>& views, size_t own);

}  // namespace tessera::detail
