#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// Maps a uniform value in (0, 1) to a value of some distribution.
struct Quantile {
  /// `formula` takes a double, or a tensor of them.
  template <typename Formula>
  static Quantile of(const Formula& formula) {
    return {formula, formula};
  }

  std::function<double(double)> of_number;
  std::function<at::Tensor(const at::Tensor&)> of_tensor;
};

Quantile normal_quantile(double mean, double deviation);

/// Fills `shard`, which holds `region` of a tensor of `sizes`. A value depends only on `key` and on
/// the element's row-major index plus `offset`, so every mesh gets the same tensor.
void fill_random(const at::Tensor& shard, const Region& region, const Sizes& sizes, uint64_t key,
                 int64_t offset, const Quantile& quantile);

/// The same values, made by tensor ops, for a device that has no kernel of its own.
void fill_random_by_ops(const at::Tensor& shard, const Region& region, const Sizes& sizes,
                        uint64_t key, int64_t offset, const Quantile& quantile);

}  // namespace tessera::detail
