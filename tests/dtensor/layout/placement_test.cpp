#include "support/common.h"

namespace tessera::testing {
namespace {

/// What `torch::chunk` gives a rank, or nothing where it makes too few pieces.
at::Tensor chunk_for(const at::Tensor& whole, int64_t dim, const DeviceMesh& axis) {
  const auto pieces = whole.chunk(axis.size(), dim);
  return axis.local_rank() < std::ssize(pieces) ? pieces[axis.local_rank()]
                                                : whole.narrow(dim, 0, 0);
}

}  // namespace

TEST_SUITE_BEGIN("placements");

TEST_CASE_RANKS("tensors go to and from their parts with gradients, uneven and empty", 1, 3) {
  const auto mesh = line_mesh(world);
  for (const int64_t rows : {0, 1, 4, 6, 7}) {
    INFO(rows, " rows");
    const auto weights = counting({rows, 2}).sin();
    const auto own_weights = chunk_for(weights, 0, mesh);
    const auto whole = counting({rows, 2}).requires_grad_();
    const auto cut = distribute_tensor(whole, mesh, {Shard(0)});
    CHECK_EQ(cut.sizes(), whole.sizes());
    assert_close(cut.to_local(), chunk_for(whole, 0, mesh), kExact);
    (cut.to_local() * own_weights).sum().backward();
    CHECK_FALSE(is_distributed_tensor(whole.grad()));
    assert_close(whole.grad(), weights, kExact);

    const auto part = chunk_for(whole.detach(), 0, mesh).clone().requires_grad_();
    const auto joined = DistributedTensor::from_local(part, mesh, {Shard(0)});
    const auto result = joined.redistribute({Shard(1)}).full_tensor();
    CHECK_FALSE(is_distributed_tensor(result));
    assert_close(result, whole, kExact);
    result.backward(weights);
    assert_close(part.grad(), own_weights, kExact);
  }

  // Each rank uses the replicated value differently, so the gradient is the sum of theirs.
  const auto shared = ones({2}, mesh, {Replicate()}, at::requires_grad());
  (shared.to_local(Placements{Partial()}) * (world.rank() + 1)).sum().backward();
  assert_close(shared.grad(), at::ones({2}) * (world.size() * (world.size() + 1) / 2), kExact);

  const auto part = at::zeros({2});
  DistributedTensor::from_local(part, mesh, {Shard(0)}).add_(1);
  assert_close(part, at::ones({2}), kExact);
}

TEST_CASE_RANKS("placements of one shape that differ in a single option are kept apart", 3) {
  const auto mesh = line_mesh(world);
  const auto whole = torch::arange(12);
  const auto held = [&](const ShardOptions& options) {
    return distribute_tensor(whole, mesh, {Shard(0, options)}).to_local();
  };
  const int64_t rank = world.rank();
  CHECK(held({}).equal(whole.chunk(3)[rank]));
  CHECK(held({.blocks = 2}).equal(whole.view({2, 6}).chunk(3, 1)[rank].flatten()));
  CHECK(held({.unit = 3}).equal(whole.split_with_sizes({6, 6, 0})[rank]));
  CHECK(held({.unit = 3, .balanced = true}).equal(whole.split_with_sizes({6, 3, 3})[rank]));
  for (const auto op : {ReduceOp::Sum, ReduceOp::Max}) {
    CHECK(distribute_tensor(whole, mesh, {Partial(op)}).placements() == Placements{Partial(op)});
  }
}

TEST_CASE_RANKS("a faulty declaration is an error on every rank", 2) {
  const auto mesh = line_mesh(world);
  const auto lopsided = at::ones({world.rank() == 0 ? 1 : 3});
  assert_throws(
      [&] { DistributedTensor::from_local(lopsided, mesh, {Shard(0)}, {.shape = {{4}}}); },
      {"from_local", "rank 0", "[1]", "[2]"});
  const auto own = at::full({2}, world.rank());
  assert_throws([&] { DistributedTensor::from_local(own, mesh, {Replicate()}); },
                {"rank 1", "rank 0", "differ"});
  assert_throws([&] { distribute_tensor(own, mesh, {Shard(0)}); }, {"rank 1", "from_local"});
  assert_close(own, at::full({2}, world.rank()), kExact);
  assert_throws(
      [&] {
        DistributedTensor::from_local(world.rank() == 0 ? own : own.to(at::kDouble), mesh,
                                      {Shard(0)});
      },
      {"dtype", "rank 1"});

  const auto whole = counting({2, 3});
  assert_throws([&] { distribute_tensor(whole, mesh, {Shard(2)}); }, {"[2, 3]", "Shard(2)"});
  assert_throws([&] { distribute_tensor(whole, mesh, {Shard(0), Shard(1)}); },
                {"one placement for each"});
  assert_throws([&] { distribute_tensor(whole, mesh, {Shard(1, {.unit = 2})}); },
                {"size 3", "units"});
  assert_throws([&] { distribute_tensor(whole.to(at::kLong), mesh, {Partial(ReduceOp::Avg)}); },
                {"floating"});
  assert_throws([&] { return DistributedTensor(whole); }, {"plain"});
  const auto cut = distribute_tensor(whole, mesh, {Shard(0)});
  assert_throws([&] { cut.to_local(Placements{Replicate()}); }, {"to_local", "Shard(0)"});
  assert_throws([&] { cut.mm(cut); }, {"cannot be multiplied"});
  assert_throws([&] { cut.view({4}); }, {"invalid for input of size 6"});
}

TEST_CASE_RANKS("each change of placement takes one collective of the right kind", 3) {
  using enum ReduceOp;
  const auto mesh = line_mesh(world);
  const auto part = at::tensor({1.F, -2.F}) * (world.rank() + 1);
  const std::map<ReduceOp, std::vector<float>> reductions{
      {Sum, {6, -12}}, {Avg, {2, -4}}, {Max, {3, -2}}, {Min, {1, -6}}, {Product, {6, -48}}};
  for (const auto& [op, values] : reductions) {
    INFO(to_string(op));
    const auto partial = DistributedTensor::from_local(part, mesh, {Partial(op)});
    const auto expected = at::tensor(values);
    const CollectiveRecorder recorder;
    assert_close(partial.redistribute({Replicate()}).to_local(), expected, kExact);
    assert_close(partial.redistribute({Shard(0)}).to_local(), chunk_for(expected, 0, mesh), kExact);
    CHECK_EQ(recorder.count(Collective::AllReduce), 1);
    CHECK_EQ(recorder.count(Collective::ReduceScatter), 1);
    CHECK_EQ(recorder.collectives().size(), 2);
    assert_close(partial * -2 + 1, expected * -2 + 1, kExact);
  }

  const auto whole = counting({4, 5});
  const auto rows = distribute_tensor(whole, mesh, {Shard(0)}).requires_grad_();
  const CollectiveRecorder recorder;
  const auto columns = DistributedTensor(rows).redistribute({Shard(1)});
  CHECK_EQ(recorder.count(Collective::AllToAll), 1);
  assert_close(columns.to_local(), chunk_for(whole, 1, mesh), kExact);
  columns.backward(columns.detach());
  assert_close(local_part(rows.grad()), chunk_for(whole, 0, mesh), kExact);
  CHECK_EQ(recorder.count(Collective::AllToAll), 2);
  CHECK_EQ(recorder.collectives().size(), 2);
}

TEST_CASE_RANKS("axes share a dim in either order, and sub-meshes mix with plain tensors", 4) {
  const auto mesh = plane_mesh(world);
  const auto swapped = mesh[{"tp", "dp"}];
  const auto whole = counting({7, 3});
  const auto dp_first = distribute_tensor(whole, mesh, {Shard(0), Shard(0)});
  const auto tp_first = distribute_tensor(whole, swapped, {Shard(0), Shard(0)});
  const auto tp_first_part = chunk_for(chunk_for(whole, 0, mesh["tp"]), 0, mesh["dp"]);
  assert_close(dp_first.to_local(), chunk_for(chunk_for(whole, 0, mesh["dp"]), 0, mesh["tp"]),
               kExact);
  assert_close(tp_first.to_local(), tp_first_part, kExact);
  assert_close(dp_first.redistribute(swapped, {Shard(0), Shard(0)}).to_local(), tp_first_part,
               kExact);
  assert_close(dp_first * tp_first, whole * whole, kExact);

  const Tensors inputs{at::randn({5, 3}).requires_grad_(), at::randn({3, 7}).requires_grad_(),
                       at::randn({7}).requires_grad_()};
  const Tensors mixed{distribute_tensor(inputs[0], mesh["dp"], {Shard(0)}),
                      distribute_tensor(inputs[1], mesh["tp"], {Shard(1)}), inputs[2]};
  const auto layer = [](const Tensors& x) { return Tensors{x[0].mm(x[1]) + x[2]}; };
  const CollectiveRecorder recorder;
  const DistributedTensor result(layer(mixed)[0]);
  CHECK(recorder.collectives().empty());
  CHECK_EQ(result.mesh(), mesh);
  CHECK_EQ(result.placements(), Placements{Shard(0), Shard(1)});
  CHECK_EQ(compare_with_unsharded(layer, inputs, mixed), std::string());

  const DeviceMesh backwards(world, {{"x", 4}}, {3, 2, 1, 0});
  assert_close(dp_first + distribute_tensor(whole, backwards, {Shard(1)}), whole * 2, kExact);
}

TEST_CASE_RANKS("a tensor moves between meshes of different ranks", 4) {
  const auto whole = counting({5, 3});
  const DeviceMesh first_two(world, {{"x", 2}}, {0, 1});
  const std::vector<DeviceMesh> targets{{world, {{"y", 2}}, {3, 2}},
                                        {world, {{"y", 3}}, {1, 2, 3}},
                                        {world, {{"y", 1}}, {0}},
                                        line_mesh(world)};
  for (const auto& target : targets) {
    for (const auto& from : Placements{Shard(0), Replicate(), Partial()}) {
      INFO(to_string(from), " to ", target.to_string());
      const auto source = first_two.contains_this_rank() ? scatter_parts(whole, first_two, {from})
                                                         : empty({5, 3}, first_two, {from});
      const auto moved = source.redistribute(target, {Shard(1)});
      if (target.contains_this_rank()) {
        assert_close(moved.to_local(), chunk_for(whole, 1, target), kExact);
      } else {
        assert_throws([&] { moved.sum(); }, {"is not in the mesh", "contains_this_rank"});
      }
    }
  }

  const auto everywhere = ones({4}, line_mesh(world), {Shard(0)}, at::requires_grad());
  assert_throws([&] { everywhere.redistribute(first_two, {Shard(0)}); }, {"gradient", "Detach"});
  assert_throws([&] { everywhere + empty({4}, first_two, {Shard(0)}); },
                {"add.Tensor", "redistribute"});
}

TEST_SUITE_END();

}  // namespace tessera::testing
