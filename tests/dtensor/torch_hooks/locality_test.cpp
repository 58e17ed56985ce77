// A loss over a cut tensor costs a rank its share of the memory, in backward too.

#include <tessera/runtime/support/memory_meter.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

using torch::indexing::Slice;

constexpr int64_t kRows = 128;
constexpr int64_t kClasses = 256;

/// Of `logits` [kRows, kClasses], and a class for each row.
using Loss = at::Tensor (*)(const at::Tensor& logits, const at::Tensor& targets);
using Losses = std::map<std::string, Loss>;

#define LOSS(...) \
  {#__VA_ARGS__,  \
   [](const at::Tensor& x, [[maybe_unused]] const at::Tensor& targets) { return __VA_ARGS__; }}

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
      LOSS(x.index({at::arange(kRows) % 4 > 0}).square().mean()),
      LOSS(x.masked_select(x > -1).mean()),
      LOSS(x.index_put({x < 0}, at::zeros({})).square().mean()),
      LOSS(at::pad(x.view({kRows, 4, -1}), {1, 1}, "circular").square().mean()),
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

  TEST_CASE_RANKS("rows that a mask picks stay on their ranks, however few", 4) {
    const auto mesh = plane_mesh(world);
    const auto logits = torch::randn({7, 3, 5}).requires_grad_();
    const auto targets = torch::randint(5, {7, 3});
    const auto places = counting({7, 3});
    for (const auto& mask : {places < 0, places == 20, places < 4, places.fmod(5) > 1}) {
      for (const Placements& cuts : {Placements{Shard(0), Shard(0)}, {Shard(0), Shard(2)}}) {
        const auto loss_of = [&](const at::Tensor& scores, const at::Tensor& classes) {
          return cross_entropy(scores.index({mask}), classes.index({mask}),
                               {.reduction = at::Reduction::Sum});
        };
        const auto cut = distribute_tensor(logits.detach(), mesh, cuts).requires_grad_();
        const auto own_rows = local_part(
            distribute_tensor(mask, mesh, {cuts[0], cuts[1] == cuts[0] ? cuts[1] : Replicate()}));
        CHECK(local_part(cut.index({mask})).size(0) == own_rows.sum().item<int64_t>());
        const auto loss = loss_of(cut, shard_batch(targets, mesh["dp"]));
        const auto expected = loss_of(logits, targets);
        assert_close(loss, expected);
        assert_close(torch::autograd::grad({loss}, {cut})[0],
                     torch::autograd::grad({expected}, {logits})[0]);
      }
    }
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
