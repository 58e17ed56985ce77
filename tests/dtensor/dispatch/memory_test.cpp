#include <tessera/runtime/comm/world_state.h>

#include "support/common.h"

namespace tessera::testing {

TEST_SUITE_BEGIN("memory");

TEST_CASE_RANKS("views alias their base as in one process", 2) {
  const auto mesh = line_mesh(world);
  const auto check = [&](const Computation& computation, const Tensors& inputs) {
    return check_rule(computation, inputs, mesh);
  };
  const auto matrix = [] { return (counting({4, 3}) + 1).requires_grad_(); };

  // Both gradients are views of one tensor, so accumulating into one in place would spoil the
  // other.
  const auto shared_gradient = [](const Tensors& x) {
    const auto early = x[0] * x[0];
    return Tensors{((x[0].view({12}) + x[1].view({12})) * counting({12})).sum() + early.sum()};
  };
  CHECK_EQ(check(shared_gradient, {matrix(), matrix()}), std::string());

  const auto write_to_row = [](const Tensors& x) {
    x[0].select(0, 1).mul_(3);
    return x;
  };
  CHECK_EQ(check(write_to_row, {matrix()}), std::string());

  const auto read_after_write = [](const Tensors& x) {
    const auto every_other = x[0].slice(0, 0, 4, 2);
    x[0].add_(1);
    every_other.mul_(2);
    return Tensors{every_other};
  };
  CHECK_EQ(check(read_after_write, {matrix()}), std::string());

  // The columns have gaps between them, so `reshape` copies and the write goes nowhere.
  const auto write_to_copy = [](const Tensors& x) {
    x[0].slice(1, 0, 2).slice(0, 0, 4, 3).reshape({4}).zero_();
    x[0].select(1, 0).unfold(0, 2, 2).contiguous().zero_();
    return x;
  };
  CHECK_EQ(check(write_to_copy, {matrix()}), std::string());

  const auto reshaped_in_place = [](const Tensors& x) {
    return Tensors{x[0].t_(), x[1].matmul(x[0])};
  };
  CHECK_EQ(check(reshaped_in_place, {matrix(), counting({3})}), std::string());

  const auto offset = DistributedTensor::from_local(counting({8}).slice(0, 4), mesh, {Replicate()});
  assert_close(offset.as_strided({2}, {1}, 1), at::tensor({5.F, 6.F}), kExact);
  const auto cut = distribute_tensor(counting({4, 3}), mesh, {Shard(0)});
  assert_throws([&] { cut[1].as_strided({2}, {1}); }, {"as_strided", "full_tensor"});
  assert_throws([&] { cut.data_ptr(); }, {"no memory of its own"});
  assert_throws([&] { cut.resize_({2, 3}); }, {"cannot be resized"});
}

TEST_CASE_RANKS("a view is allowed by the whole tensor's strides and not by a shard's", 2) {
  using View = at::Tensor (*)(const at::Tensor&);
  const std::vector<std::pair<std::vector<int64_t>, View>> cases{
      {{10}, [](const at::Tensor& x) { return at::view_as_complex(x.slice(0, 6).view({2, 2})); }},
      {{10}, [](const at::Tensor& x) { return x.slice(0, 6).view({2, 2}).view(at::kDouble); }},
      {{3, 10},
       [](const at::Tensor& x) { return at::view_as_complex(x.slice(1, 0, 4).view({3, 2, 2})); }},
      {{4, 6}, [](const at::Tensor& x) { return x.slice(1, 1).slice(1, 0, 5, 2).reshape({12}); }},
  };
  for (const auto& [sizes, view] : cases) {
    const auto write_both = [view](const Tensors& x) {
      const auto seen = view(x[0]);
      x[0].add_(1);
      seen.neg_();
      return Tensors{x[0], seen};
    };
    CHECK_EQ(check_rule(write_both, {counting(sizes)}, line_mesh(world)), std::string());
  }

  // The second rank's rows are unevenly spaced, so its part of a broadcast gradient is dense.
  const auto joined = [](const Tensors& x) {
    return Tensors{at::cat(x).view({7, 3, 4}).transpose(1, 2).sum()};
  };
  CHECK_EQ(
      check_rule(joined, {counting({4, 12}).requires_grad_(), counting({3, 12})}, line_mesh(world)),
      std::string());
}

TEST_CASE_RANKS("a write is kept where elements or operands share memory", 2) {
  const std::vector<std::pair<std::vector<int64_t>, void (*)(const at::Tensor&)>> cases{
      {{4, 6},
       [](const at::Tensor& x) { x.unfold(1, 2, 1).slice(0, 0, 4, 2).select(2, 0).neg_(); }},
      {{4, 6},
       [](const at::Tensor& x) { x.unfold(1, 2, 1).slice(0, 0, 4, 2).select(2, 1).neg_(); }},
      {{4, 6},
       [](const at::Tensor& x) {
         const auto windows = x.unfold(1, 2, 1).slice(0, 0, 4, 2);
         windows.select(2, 0).add_(100);
         windows.select(2, 1).mul_(2);
       }},
      {{4}, [](const at::Tensor& x) { x.unsqueeze(1).expand({4, 4}).diagonal().fill_(7); }},
      {{3, 4},
       [](const at::Tensor& x) { x.index_copy_(1, at::tensor({2L, 3L}), x.narrow(1, 0, 2)); }},
      {{3, 4}, [](const at::Tensor& x) { x.slice(1, 0, 3).copy_(x.slice(1, 1, 4)); }},
      {{1, 8}, [](const at::Tensor& x) { x.narrow(1, 0, 2).cumsum_(1); }},
  };
  for (size_t index = 0; index < cases.size(); ++index) {
    INFO("case ", index);
    const auto written = [&](const Tensors& x) {
      cases[index].second(x[0]);
      return x;
    };
    CHECK_EQ(check_rule(written, {counting(cases[index].first) + 1}, line_mesh(world)),
             std::string());
  }
}

TEST_CASE_RANKS("an op keeps its writes, with a rule or with the fallback", 2) {
  const auto mesh = line_mesh(world);
  const auto values = counting({3, 4}).sin();
  const auto channels = counting({4}) + 1;
  const std::vector<std::pair<Computation, Tensors>> cases{
      {[](Tensors x) { return Tensors{at::cumsum_out(x[1], x[0], 0)}; }, {values, values * 0}},
      {[](const Tensors& x) {
         at::_foreach_mul_(x, 3);
         return x;
       },
       {values, channels}},
      {[](const Tensors& x) {
         return Tensors{at::batch_norm(x[0], {}, {}, x[1], x[2], true, 0.1, 1e-3, false)};
       },
       {values, channels, channels}},
  };
  for (const auto& [computation, inputs] : cases) {
    CHECK_EQ(check_rule(computation, inputs, mesh), std::string());
  }

  const CollectiveRecorder recorder;
  const auto cut = distribute_tensor(values, mesh, {Shard(0)});
  const auto row = cut[2];
  const auto expected = values.clone().renorm_(2, 1, 0.5);
  cut.renorm_(2, 1, 0.5);
  CHECK(recorder.fallbacks() == std::vector<std::string>{"renorm_"});
  CHECK_EQ(cut.placements(), Placements{Shard(0)});
  assert_close(cut, expected, kExact);
  assert_close(row, expected[2], kExact);

  // This op writes to its statistics, though its schema does not say so.
  const auto update = [](const Tensors& x) {
    return Tensors{std::get<0>(at::batch_norm_update_stats(x[0], x[1], x[2], 0.1))};
  };
  CHECK_EQ(check_rule(update, {values, channels, channels}, mesh), std::string());
}

TEST_CASE_RANKS("factories allocate only the shard", 4) {
  const auto mesh = plane_mesh(world);
  const Placements blocks{Shard(0), Shard(1)};
  for (const auto& made :
       {empty({6, 8}, mesh, blocks), zeros({6, 8}, mesh, blocks), ones({6, 8}, mesh, blocks),
        full({6, 8}, 2.5, mesh, blocks), rand({6, 8}, mesh, blocks), randn({6, 8}, mesh, blocks)}) {
    CHECK_EQ(made.placements(), blocks);
    for (const auto& alike :
         Tensors{made, at::zeros_like(made), at::rand_like(made), made.new_ones({6, 8}),
                 made.new_empty_strided({6, 8}, {8, 1})}) {
      CHECK_EQ(local_part(alike).storage().nbytes(), 3 * 4 * sizeof(float));
    }
  }

  // No machine could hold even one element for each row and column of these.
  constexpr int64_t kHuge = int64_t{1} << 50;
  if (world.rank() > 0) {
    const auto line = line_mesh(world);
    const Placements on_first_rank{Shard(0)};
    CHECK_EQ(zeros({1, kHuge}, line, on_first_rank).to_local().numel(), 0);
    CHECK_EQ(ones({1, kHuge}, line, on_first_rank).to_local().numel(), 0);
  }
  // Every rank of a mesh must make a draw, so here each plays the second rank of a dry run.
  CHECK_EQ(randn({1, kHuge}, line_mesh(detail::dry_run_world(1, 2)), {Shard(0)}).to_local().numel(),
           0);

  for (const Placements& placements :
       {blocks, {Partial(), Shard(0)}, {Partial(ReduceOp::Product), Replicate()}}) {
    assert_close(zeros({3, 1}, mesh, placements), at::zeros({3, 1}), kExact);
    assert_close(ones({3, 0}, mesh, placements), at::ones({3, 0}), kExact);
    assert_close(full({3, 1}, 7, mesh, placements), at::full({3, 1}, 7), kExact);
  }
  const auto leaf = ones({2, 2}, mesh, blocks, at::dtype(at::kDouble).requires_grad(true));
  CHECK((leaf.is_leaf() && leaf.requires_grad() && leaf.scalar_type() == at::kDouble));
  assert_throws([&] { zeros({-1, 2}, mesh, blocks); }, {"zeros", "negative"});
}

TEST_CASE_RANKS("torch::load fills the shards, and torch::save asks for whole tensors", 2) {
  const auto mesh = line_mesh(world);
  torch::nn::Linear source(4, 5);
  std::stringstream archive;
  torch::save(source, archive);

  torch::nn::Linear sharded(4, 5);
  sharded->weight.set_data(distribute_tensor(sharded->weight.detach(), mesh, {Shard(0)}));
  torch::load(sharded, archive);
  CHECK_EQ(placements_of(sharded->weight), Placements{Shard(0)});
  assert_params_equal(*sharded, *source);

  std::stringstream refused;
  assert_throws([&] { torch::save(sharded, refused); }, {"full_tensor"});
  assert_throws([&] { torch::save(sharded->weight, refused); }, {"full_tensor"});
  assert_throws([&] { torch::pickle_save(sharded->weight); }, {"full_tensor"});

  std::stringstream whole;
  torch::save(full_tensor(sharded->weight), whole);
  at::Tensor loaded = zeros({5, 4}, mesh, {Shard(1)});
  torch::load(loaded, whole);
  assert_close(loaded, source->weight, kExact);
  at::Tensor misfit = zeros({6, 4}, mesh, {Shard(1)});
  assert_throws([&] { torch::load(misfit, whole); }, {"[5, 4] cannot be loaded", "[6, 4]"});

  const auto copy = std::dynamic_pointer_cast<torch::nn::LinearImpl>(sharded->clone());
  copy->to(at::kDouble);
  CHECK_EQ(placements_of(copy->weight), Placements{Shard(0)});
  assert_close(copy->weight, source->weight.to(at::kDouble), kExact);
}

TEST_SUITE_END();

}  // namespace tessera::testing
