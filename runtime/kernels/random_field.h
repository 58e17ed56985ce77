#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

#include <tessera/runtime/kernels/formula.h>
#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// Maps a uniform value in (0, 1) to a value of some distribution.
struct Quantile {
  /// `function` takes a double, or a tensor of them.
  template <typename Function>
  static Quantile of(const Function& function) {
    return {function, function};
  }

  std::function<double(double)> of_number;
  std::function<at::Tensor(const at::Tensor&)> of_tensor;
  /// The same function, if it is one that a GPU's kernel knows.
  std::optional<Formula> formula = std::nullopt;
};

Quantile normal_quantile(double mean, double deviation);
/// `value` with the given chance, and otherwise zero.
Quantile bernoulli_quantile(double chance, double value = 1);

/// Fills `shard`, which holds `region` of a tensor of `sizes`. A value depends only on `key` and on
/// the element's row-major index plus `offset`, so every mesh gets the same tensor.
void fill_random(const at::Tensor& shard, const Region& region, const Sizes& sizes, uint64_t key,
                 int64_t offset, const Quantile& quantile);

/// The same values, made by tensor ops, for a device that has no kernel of its own.
void fill_random_by_ops(const at::Tensor& shard, const Region& region, const Sizes& sizes,
                        uint64_t key, int64_t offset, const Quantile& quantile);

/// The shard after dropout, and the mask of the elements that it keeps, each with chance `keep`.
/// The other arguments are those of `fill_random`.
std::tuple<at::Tensor, at::Tensor> dropout_by_ops(const at::Tensor& shard, const Region& region,
                                                  const Sizes& sizes, uint64_t key, int64_t offset,
                                                  double keep);

}  // namespace tessera::detail
