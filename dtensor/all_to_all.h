#pragma once

#include <ATen/core/Tensor.h>

#include <tessera/dtensor/device_mesh.h>

namespace tessera {

namespace detail {
struct RowExchange;
}

/// A differentiable all-to-all of uneven sizes, for plain tensors that differ by rank, such as
/// those of `to_local` or inside `local_map`. Every rank of the mesh must make each call, and must
/// use each result, even an empty one, if a gradient is to flow back.
class AllToAll {
 public:
  /// This rank will send `counts[i]` rows to the mesh's i-th rank. The ranks exchange their counts.
  AllToAll(const std::vector<int64_t>& counts, const DeviceMesh& mesh);

  /// How many rows come from each rank.
  const std::vector<int64_t>& received_counts() const { return received_counts_; }

  /// `rows` has those for the first rank, then those for the second, and so on. So does the result,
  /// by sender.
  at::Tensor send(const at::Tensor& rows) const;
  /// The inverse: each row goes back to where that row of `send`'s result came from.
  at::Tensor send_back(const at::Tensor& rows) const;

 private:
  std::vector<int64_t> received_counts_;
  std::shared_ptr<const detail::RowExchange> exchange_;
};

}  // namespace tessera
