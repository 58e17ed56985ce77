#include "support/common.h"

namespace tessera::testing {
namespace {

/// On one rank nothing has to move, on two it does, and a program must not be able to tell.
std::vector<DeviceMesh> moving_and_still(const World& world) {
  const DeviceMesh mesh(world, {{"all", world.size()}, {"alone", 1}});
  return {mesh["all"], mesh["alone"]};
}

void check_writes_in_local_map(const DeviceMesh& mesh) {
  for (const auto& wanted : Placements{Shard(0), Shard(1), Replicate()}) {
    const auto leaf = counting({4, 3}).requires_grad_();
    const at::Tensor input = distribute_tensor(leaf, mesh, {Shard(0)}) * 1;
    const auto triple = [](const Tensors& parts) { return Tensors{parts[0].mul_(3)}; };
    const auto result = local_map(triple, {input}, mesh, {{wanted}}, {{wanted}})[0];
    assert_close(input, counting({4, 3}) * 3);
    result.add_(1);
    assert_close(input, counting({4, 3}) * 3);
    (input + result * 2).sum().backward();
    assert_close(leaf.grad(), torch::full({4, 3}, 9.F));
  }
}

void check_writes_to_parts(const DeviceMesh& mesh) {
  const auto leaf = counting({4, 2}).requires_grad_();
  const DistributedTensor rows(distribute_tensor(leaf, mesh, {Shard(0)}) * 1);
  rows.to_local().mul_(5);
  rows.sum().backward();
  assert_close(leaf.grad(), torch::full({4, 2}, 5.F));

  const auto own = torch::ones({2}).requires_grad_();
  const auto part = own * 1;
  DistributedTensor::from_local(part, mesh, {Shard(0)}).mul_(4);
  part.sum().backward();
  assert_close(own.grad(), torch::full({2}, 4.F));

  const auto table = distribute_tensor(counting({4, 2}), mesh, {Shard(0)});
  local_part(table[3]).zero_();
  assert_close(table.sum(), torch::tensor(15.F));
}

void check_copies(const DeviceMesh& mesh) {
  const auto rows = distribute_tensor(counting({4, 2}), mesh, {Shard(0)});
  for (const auto& placement : Placements{Shard(0), Shard(1), Replicate()}) {
    rows.redistribute({placement}).zero_();
  }
  rows.full_tensor().zero_();
  assert_close(rows, counting({4, 2}));

  CHECK(rows.is_alias_of(rows.t()));
  CHECK(rows[1].is_alias_of(rows.flatten()));
  CHECK(rows.is_alias_of(rows.detach()));
  CHECK_FALSE(rows.is_alias_of(rows * 1));
  CHECK_FALSE(rows.is_alias_of(rows.redistribute({Shard(0)})));
}

void check_targets(const DeviceMesh& mesh) {
  const auto batch = counting({2, 3, 2, 2});
  for (const auto& placement : Placements{Replicate(), Shard(0), Shard(2)}) {
    auto out = distribute_tensor(at::zeros({3, 2, 2, 2}), mesh, {placement}).transpose(0, 1);
    at::matmul_out(out, batch, batch);
    assert_close(out, batch.matmul(batch));

    auto small = distribute_tensor(at::zeros({1, 1, 1}), mesh, {placement})[0];
    const auto blocks = distribute_tensor(batch[0], mesh, {Shard(0)});
    assert_throws([&] { small.addbmm_(blocks, blocks); }, {"resize"});
    CHECK(small.numel() == 1);
  }
}

void check_captures(const DeviceMesh& mesh) {
  const auto whole = counting({5, 3});
  for (const bool is_sharded : {false, true}) {
    const auto leaf = torch::ones({3}).requires_grad_();
    const at::Tensor gain = is_sharded ? distribute_tensor(leaf, mesh, {Shard(0)}) * 2 : leaf * 2;
    const auto scale = [&](const Tensors& parts) { return Tensors{parts[0] * gain}; };
    const auto rows = shard_batch(whole, mesh);
    const auto scaled = local_map(scale, {rows}, mesh, {{Shard(0)}}, {{Shard(0)}})[0];
    (scaled.sum() + gain.sum()).backward();
    assert_close(leaf.grad(), (whole.sum(0) + 1) * 2);
  }
}

/// A sum of two numbers, of which each rank has one.
at::Tensor sum_over_ranks(const DeviceMesh& mesh, const at::Tensor& both) {
  return shard_batch(both.view({2, 1}), mesh).sum(0);
}

void check_partial_values(const DeviceMesh& mesh) {
  const auto cancelling = torch::tensor({90000.F, -89997.F});
  assert_close(sum_over_ranks(mesh, cancelling).to(at::kHalf), torch::full({1}, 3, at::kHalf));
  assert_close(sum_over_ranks(mesh, cancelling.to(at::kDouble) * 1e5 + 0.25).to(at::kFloat),
               torch::full({1}, 300000.5F), kExact);
  assert_close(sum_over_ranks(mesh, torch::tensor({(1 << 24) + 1, -(1 << 24)})).to(at::kFloat),
               torch::ones({1}), kExact);

  const auto mixed_signs = torch::tensor({3.F, -1.F});
  const auto infinity = torch::full({1}, INFINITY);
  assert_close(sum_over_ranks(mesh, mixed_signs) / torch::zeros({1}), infinity);
  assert_close(sum_over_ranks(mesh, mixed_signs) / 0, infinity);
  assert_close(sum_over_ranks(mesh, mixed_signs) * INFINITY, infinity);

  // In bf16 each rank's own sum, 257 or -256, would be rounded before they cancel.
  const auto narrow = torch::tensor({256, 1, -256, 0}, at::kBFloat16).view({4, 1});
  const auto rows = shard_batch(narrow, mesh);
  assert_close(rows.sum(0), narrow.sum(0), kExact);
  assert_close(rows.t().mm(at::ones_like(narrow)), torch::ones({1, 1}, at::kBFloat16), kExact);

  const CollectiveRecorder recorder;
  const auto linear = (sum_over_ranks(mesh, mixed_signs) * 3 / 4).to(at::kDouble);
  CHECK(recorder.collectives().empty());
  assert_close(linear, torch::full({1}, 1.5, at::kDouble));
}

void check_ordinary_uses(const DeviceMesh& mesh) {
  const auto whole = counting({2, 24}).sin();
  const auto signal = distribute_tensor(whole, mesh, {Shard(0)});
  CHECK(c10::str(signal.gt(0).sum()) == c10::str(whole.gt(0).sum()));

  const auto round_trip = [](const at::Tensor& input) {
    const auto window = at::hann_window(8);
    return at::istft(at::stft(input, 8, {}, {}, window, true, "reflect", false, {}, true) * 2, 8,
                     {}, {}, window);
  };
  assert_close(round_trip(signal), round_trip(whole));

  auto out = distribute_tensor(at::zeros({24}), mesh, {Shard(0)});
  at::quantile_out(out, signal, 0.25, 0);
  assert_close(out, whole.quantile(0.25, 0));
}

}  // namespace

TEST_CASE_RANKS("writes, aliases and partial sums do the same on every mesh", 2) {
  for (const auto& mesh : moving_and_still(world)) {
    INFO(mesh.to_string());
    check_writes_in_local_map(mesh);
    check_writes_to_parts(mesh);
    check_copies(mesh);
    check_targets(mesh);
    check_captures(mesh);
    check_partial_values(mesh);
    check_ordinary_uses(mesh);
  }
}

}  // namespace tessera::testing
