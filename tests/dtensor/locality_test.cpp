// A loss over a cut tensor costs a rank its share of the memory, in backward too.

#include <tessera/dtensor/support/memory_meter.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

using torch::indexing::Slice;

constexpr int64_t kRows = 128;
constexpr int64_t kClasses = 256;

/// Of `logits` [kRows, kClasses], and a class for each row.
using Loss = at::Tensor (*)(const at::Tensor& logits, const at::Tensor& targets);
using Losses = std::map<std::string, Loss>;

#define LOSS(...)                                                                          \
  {                                                                                        \
    #__VA_ARGS__, [](const at::Tensor& x, [[maybe_unused]] const at::Tensor& targets) {    \
      return __VA_ARGS__;                                                                  \
    }                                                                                      \
  }

Losses losses_for_any_cut() {
  return {
      LOSS((x * 2).sum()),
      LOSS(x.square().mean()),
      LOSS((x * 2).sum(0).square().sum()),
      LOSS(x.mean({0, -1}, /*keepdim=*/true).exp().sum()),
      LOSS(x.gather(1, targets.unsqueeze(1)).square().mean()),
      LOSS(x.index_select(1, at::tensor({3, 200, 3}, at::kLong)).square().mean()),
      LOSS(x.index({at::arange(kRows), targets}).square().mean()),
      LOSS(x.index({Slice(), at::tensor({-1, 7}, at::kLong)}).square().mean()),
  };
}

Losses losses_for_cut_rows() {
  auto losses = losses_for_any_cut();
  losses.insert({
      LOSS(std::get<0>(x.max(1)).mean()),
      LOSS(std::get<0>(x.topk(2)).square().mean()),
      LOSS(std::get<0>(x.sort()).select(1, 5).mean()),
      LOSS(std::get<0>(x.cummax(1)).square().mean()),
      LOSS(x.take_along_dim(targets.unsqueeze(1), 1).mean()),
      LOSS((at::one_hot(targets, kClasses) * x).sum()),
  });
  return losses;
}

struct Differentiated {
  at::Tensor gradient;
  int64_t peak_bytes;
};

Differentiated differentiate(Loss loss, const at::Tensor& logits, const at::Tensor& targets) {
  const auto leaf = logits.detach().requires_grad_();
  const detail::MemoryMeter meter;
  const auto gradient = torch::autograd::grad({loss(leaf, targets)}, {leaf})[0];
  return {gradient, meter.peak()};
}

void check_shares(const Losses& losses, const DeviceMesh& mesh, const Placement& cut,
                  const Placement& cut_of_targets) {
  const auto logits = torch::randn({kRows, kClasses});
  const auto targets = torch::randint(kClasses, {kRows});
  const auto cut_logits = distribute_tensor(logits, mesh, {cut});
  const auto cut_targets = distribute_tensor(targets, mesh, {cut_of_targets});
  for (const auto& [name, loss] : losses) {
    INFO(name);
    const auto alone = differentiate(loss, logits, targets);
    const CollectiveRecorder recorder;
    const auto shared = differentiate(loss, cut_logits, cut_targets);
    for (const auto& record : recorder.collectives()) {
      CHECK(record.bytes <= logits.nbytes() / 32);
    }
    CHECK(DistributedTensor(shared.gradient).placements() == Placements{cut});
    // A quarter, and room for indices and for results that are not cut.
    CHECK(shared.peak_bytes <= alone.peak_bytes / 3);
    assert_close(shared.gradient, alone.gradient);
  }
}

}  // namespace

TEST_SUITE("locality") {
  TEST_CASE_RANKS("reductions, lookups and selections of cut rows have cut gradients", 4) {
    check_shares(losses_for_cut_rows(), line_mesh(world), Shard(0), Shard(0));
  }

  TEST_CASE_RANKS("reductions and lookups of cut classes have cut gradients", 4) {
    check_shares(losses_for_any_cut(), line_mesh(world), Shard(1), Replicate());
  }

  TEST_CASE_RANKS("a lookup into a cut dim refuses what one process refuses", 2) {
    const auto table = distribute_tensor(counting({4, 3}), line_mesh(world), {Shard(0)});
    for (const int64_t index : {4, -5}) {
      const auto indices = at::tensor({int64_t{0}, index});
      const auto cause = fmt::format("index {} is out of range for size 4", index);
      assert_throws([&] { table.index({indices}); }, {cause});
      assert_throws([&] { table.index_put({indices}, at::ones({}), true); }, {cause});
    }
    const auto indices = at::tensor({1, 2}, at::kLong);
    const auto rows = table.detach().requires_grad_().index_select(0, indices);
    indices.zero_();
    assert_throws([&] { rows.sum().backward(); }, {"modified by an inplace operation"});
  }
}

}  // namespace tessera::testing
