#include <ATen/ATen.h>
#include <ATen/native/Math.h>

#include <tessera/runtime/kernels/random_field.h>
#include <tessera/runtime/kernels/table.h>

namespace tessera::detail {
namespace {

/// Bounds the temporaries, which take some 80 bytes an element.
constexpr int64_t kElementsAtOnce = 1 << 22;
constexpr int64_t kWord = 0xffffffff;

at::Tensor high_word(const at::Tensor& values) {
  return values.bitwise_right_shift(32).bitwise_and_(kWord);
}

/// Philox4x32-10, each word in an int64, with two elements to a counter as on the host.
at::Tensor levels_at(const at::Tensor& indices, uint64_t key) {
  const auto counters = indices.bitwise_right_shift(1);
  const auto zeros = at::zeros_like(counters);
  std::array words{counters & kWord, high_word(counters), zeros, zeros};
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
    const auto first = words[0] * int64_t{0xD2511F53};
    const auto second = words[2] * int64_t{0xCD9E8D57};
    words = {high_word(second) ^ words[1] ^ int64_t{low_key}, second & kWord,
             high_word(first) ^ words[3] ^ int64_t{high_key}, first & kWord};
  }
  const auto is_odd = (indices & 1).to(at::kBool);
  const auto bits = at::where(is_odd, words[2], words[0]).bitwise_left_shift(20) |
                    at::where(is_odd, words[3], words[1]).bitwise_right_shift(12);
  return (bits.to(at::kDouble) + 0.5) * 0x1p-52;
}

/// For each dim, what each held index adds to an element's row-major index.
std::vector<at::Tensor> offsets_by_dim(const Region& region, const Sizes& sizes,
                                       const at::TensorOptions& options) {
  std::vector<at::Tensor> offsets;
  for (size_t dim = 0; dim < region.size(); ++dim) {
    std::vector<at::Tensor> runs;
    for (const auto& interval : region[dim]) {
      runs.push_back(at::arange(interval.begin, interval.end, options));
    }
    offsets.push_back(at::cat(runs) * product(sizes, dim + 1));
  }
  return offsets;
}

}  // namespace

Quantile normal_quantile(double mean, double deviation) {
  return {[=](double level) { return mean + deviation * calc_ndtri(level); },
          [=](const at::Tensor& levels) { return mean + deviation * at::special_ndtri(levels); },
          Formula{.kind = Formula::Kind::Normal, .shift = mean, .scale = deviation}};
}

Quantile bernoulli_quantile(double chance, double value) {
  auto quantile = Quantile::of([=](const auto& level) { return (level < chance) * value; });
  quantile.formula = {.kind = Formula::Kind::Bernoulli, .scale = value, .chance = chance};
  return quantile;
}

void fill_random(const at::Tensor& shard, const Region& region, const Sizes& sizes, uint64_t key,
                 int64_t offset, const Quantile& quantile) {
  TORCH_CHECK(!shard.is_complex(),
              "random values for complex distributed tensors are not supported");
  kernel_table().fill_random(shard.device(), shard, region, sizes, key, offset, quantile);
}

void fill_random_by_ops(const at::Tensor& shard, const Region& region, const Sizes& sizes,
                        uint64_t key, int64_t offset, const Quantile& quantile) {
  if (shard.numel() == 0) {
    return;
  }
  const auto options = shard.options().dtype(at::kLong);
  const auto offsets = offsets_by_dim(region, sizes, options);
  const auto values = shard.is_contiguous() ? shard : at::empty(shard.sizes(), shard.options());
  for (int64_t first = 0; first < shard.numel(); first += kElementsAtOnce) {
    const auto part = values.view(-1).slice(0, first, first + kElementsAtOnce);
    auto places = at::arange(first, first + part.numel(), options);
    const auto indices = at::full_like(places, offset);
    for (int64_t dim = shard.dim(); dim-- > 0; places = places.floor_divide(shard.size(dim))) {
      indices.add_(offsets[dim].index_select(0, places.remainder(shard.size(dim))));
    }
    part.copy_(quantile.of_tensor(levels_at(indices, key)));
  }
  shard.copy_(values);
}

TensorPair dropout_by_ops(const at::Tensor& shard, const Region& region, const Sizes& sizes,
                          uint64_t key, int64_t offset, double keep) {
  const auto mask = at::empty_like(shard, at::kBool);
  fill_random(mask, region, sizes, key, offset, bernoulli_quantile(keep));
  return {shard * mask * (keep > 0 ? 1 / keep : 0), mask};
}

}  // namespace tessera::detail
