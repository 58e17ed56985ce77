#include <tessera/runtime/support/memory_meter.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

/// All the logits, with the mask written out element by element.
at::Tensor dense_logits(const at::Tensor& query, const at::Tensor& key, const AttentionMask& mask) {
  const int64_t length = query.size(1);
  const auto own = torch::arange(length).view({1, 1, -1, 1});
  const auto other = torch::arange(length);
  auto hidden = (other > own) | (other <= own - (mask.window > 0 ? mask.window : length));
  if (mask.starts.defined()) {
    hidden = hidden | (other < mask.starts.view({-1, 1, length, 1}));
  }
  if (mask.padding.defined()) {
    hidden = hidden | (mask.padding.view({-1, 1, 1, length}).eq(0) & other.ne(own));
  }
  const auto keys = key.repeat_interleave(query.size(2) / key.size(2), 2);
  return (at::einsum("bqhc,bkhc->bhqk", {query, keys}) / 2).masked_fill(hidden, -INFINITY);
}

std::vector<AttentionMask> masks_for(int64_t length) {
  const auto indices = torch::arange(length).expand({3, length});
  const auto sizes = torch::tensor({{7}, {90}, {1000}});
  const auto starts = indices - indices % sizes;
  const auto padding = (indices % sizes).ne(2);
  return {{},
          {.window = 70},
          {.starts = starts},
          {.padding = padding},
          {.window = 5, .starts = starts, .padding = padding}};
}

Tensors with_gradients(const Tensors& inputs,
                       const std::function<at::Tensor(const Tensors&)>& compute) {
  const auto output = compute(inputs);
  auto results = torch::autograd::grad({output.sin().sum()}, inputs);
  results.push_back(output);
  return results;
}

}  // namespace

TEST_SUITE("attention, on any device") {
  TEST_CASE_RANKS("masks and dropout give the dense result, however attention is sharded", 2) {
    constexpr int64_t kLength = 150;
    const auto mesh = line_mesh(world);
    const auto draw = [](int64_t heads) {
      return torch::randn({3, kLength, heads, 4}, at::kDouble).requires_grad_();
    };
    const Tensors whole{draw(4), draw(2), draw(2)};
    const auto there = [&](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.to(world.device()) : tensor;
    };
    for (const auto& mask : masks_for(kLength)) {
      const auto expected = with_gradients(whole, [&](const Tensors& x) {
        return dense_logits(x[0], x[1], mask)
            .softmax(-1)
            .matmul(x[2].repeat_interleave(2, 2).transpose(1, 2))
            .transpose(1, 2);
      });
      const AttentionMask moved{mask.window, there(mask.starts), there(mask.padding)};
      const auto ours = [&](const Placement& placement, double dropout) {
        manual_seed(3);
        return with_gradients(whole, [&](const Tensors& x) {
          const auto placed = [&](int index) {
            return distribute_tensor(there(x[index]), mesh, {placement});
          };
          return attend(placed(0), placed(1), placed(2), moved, dropout);
        });
      };
      const auto dropped = ours(Replicate(), 0.5);
      CHECK(difference(dropped[3], expected[3]) != "");
      for (const auto& placement : Placements{Shard(0), Shard(2)}) {
        const auto plain = ours(placement, 0);
        const auto with_dropout = ours(placement, 0.5);
        for (size_t index = 0; index < expected.size(); ++index) {
          assert_close(plain[index], expected[index]);
          assert_close(with_dropout[index], dropped[index]);
        }
      }
      assert_close(largest_logits(distribute_tensor(there(whole[0]), mesh, {Shard(2)}),
                                  there(whole[1]), moved),
                   dense_logits(whole[0], whole[1], mask).amax({0, 2, 3}).to(at::kFloat));
    }
  }
}

TEST_CASE("attention's dropout keeps its share of weights, and backward drops the same ones") {
  const auto query = torch::zeros({1, 200, 2, 4}, at::kDouble);
  const auto value = torch::ones_like(query).requires_grad_();
  const auto output = attend(query, query, value, {}, /*dropout=*/0.25);
  CHECK(output.mean().item<double>() == doctest::Approx(1).epsilon(0.02));
  output.sum().backward();
  // The output is linear in the values, which are ones.
  assert_close(value.grad().sum(), output.sum());
}

TEST_CASE("attention holds nothing that grows with the square of the length") {
  constexpr int64_t kLength = 3000;
  const auto heads = torch::randn({1, kLength, 2, 4}).requires_grad_();
  const AttentionMask documents{.starts = torch::zeros({1, kLength}, at::kLong)};
  const detail::MemoryMeter meter;
  (attend(heads, heads, heads, documents) + attend(heads, heads, heads, {}, 0.1)).sum().backward();
  largest_logits(heads, heads, documents);
  CHECK(meter.peak() < 2 * kLength * kLength * 4 / 4);
}

TEST_CASE("with dropout, attention in fp16 takes logits that fit only once they are scaled") {
  const auto heads = torch::full({1, 3, 1, 64}, 40, at::kHalf);
  assert_close(attend(heads, heads, heads, {}, /*dropout=*/1e-9), heads, {0x1p-10, 0});
}

}  // namespace tessera::testing
