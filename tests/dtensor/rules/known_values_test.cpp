#include "support/common.h"

// Small cases, with closed forms, in which a rank's part is easily mistaken for the whole.
namespace tessera::testing {

TEST_SUITE_BEGIN("known values");

TEST_CASE_RANKS("reductions and writes act on the value and not on each part", 2) {
  const auto mesh = line_mesh(world);
  const auto rows = [&](const at::Tensor& whole) {
    return distribute_tensor(whole, mesh, {Shard(0)});
  };

  const auto total = rows(counting({6})).sum();
  CHECK_EQ(total.item<float>(), 15);
  CHECK_EQ((total + 3).item<float>(), 18);
  auto raised = total.clone();
  raised += 3;
  CHECK_EQ(raised.item<float>(), 18);

  const CollectiveRecorder recorder;
  if (world.rank() == 0) {
    CHECK_EQ(total.item<float>(), 15);
  }
  CHECK(recorder.collectives().empty());

  const auto part = world.rank() == 0 ? at::tensor({3.F, 0.F}) : at::tensor({0.F, 4.F});
  const auto partial = DistributedTensor::from_local(part, mesh, {Partial()});
  CHECK_EQ(partial.norm().item<float>(), 5);
  assert_close(partial + 3, at::tensor({6.F, 7.F}), kExact);
  assert_close(partial.clone().add_(3), at::tensor({6.F, 7.F}), kExact);
  assert_close(partial.fill_(5), at::full({2}, 5.0), kExact);

  CHECK_EQ(rows(counting({3, 5})).mean().item<float>(), 7);
  CHECK_EQ(rows(counting({1, 5})).mean().item<float>(), 2);
  assert_close(rows(counting({3, 4})).view({12}), counting({12}), kExact);

  const auto written = rows(at::ones({4, 2}));
  written.slice(0, 0, 1).zero_();
  assert_close(written, counting({4, 2}).ge(2).to(at::kFloat), kExact);

  // Halves that are each rounded would add up to 0.
  const auto halves = DistributedTensor::from_local(at::full({2}, 0.5), mesh, {Partial()});
  assert_close(zeros({2}, mesh, {Partial()}, at::kLong).copy_(halves), at::ones({2}, at::kLong),
               kExact);
  const auto counts = zeros({2}, mesh, {Partial()}, at::kLong);
  assert_close(counts.slice_scatter(halves), at::ones({2}, at::kLong), kExact);
  assert_close(counts.view({1, 2}).select_scatter(halves, 0, 0), at::ones({1, 2}, at::kLong),
               kExact);
}

TEST_CASE_RANKS("losses take bytes and columns as LibTorch does, and logsumexp complex values", 2) {
  const auto rows = [&](const at::Tensor& whole) {
    return distribute_tensor(whole, line_mesh(world), {Shard(0)});
  };
  const auto scores = rows(-at::ones({2, 256}));
  CHECK_EQ(at::nll_loss(scores, at::tensor({156, 3}).to(at::kByte), {}, at::Reduction::Sum)
               .item<float>(),
           2);
  assert_throws([&] { at::nll_loss(scores, at::tensor({1.5F, 3.F})); }, {"Long or Byte", "Float"});

  const auto chances = rows(at::tensor({0.9F, 0.1F}).view({2, 1})).requires_grad_();
  const auto loss = at::binary_cross_entropy(chances, at::tensor({1.F, 0.F}));
  loss.backward();
  CHECK_EQ(loss.item<float>(), doctest::Approx(-std::log(0.9)));
  assert_close(chances.grad(), at::tensor({-1.F, 1.F}).view({2, 1}) / 1.8);

  const auto total = rows(at::complex(at::zeros({2}), at::ones({2}))).logsumexp({0});
  assert_close(at::view_as_real(total), at::tensor({std::log(2.F), 1.F}));
}

TEST_CASE_RANKS("extremes and norms are right across empty shards and unlike meshes", 4) {
  const auto values = distribute_tensor(counting({5}), line_mesh(world), {Shard(0)});
  CHECK_EQ(values.to_local().numel() == 0, world.rank() == 3);
  CHECK_EQ(values.max().item<float>(), 4);
  CHECK_EQ((-values - 1).max().item<float>(), -1);
  CHECK_EQ(values.argmax().item<int64_t>(), 4);
  CHECK_EQ(at::linalg_vector_norm(values, INFINITY).item<float>(), 4);

  const auto mesh = plane_mesh(world);
  const auto with_gradient = [](const at::Tensor& gradient) {
    auto parameter = at::zeros_like(gradient).requires_grad_();
    parameter.mutable_grad() = gradient.clone();
    return parameter;
  };
  const auto stock_clip = [](const Tensors& parameters) {
    return torch::nn::utils::clip_grad_norm_(parameters, 1);
  };
  const auto our_clip = [](const Tensors& parameters) {
    return clip_grad_norm(parameters, 1).item<double>();
  };
  for (const auto& clip : {+stock_clip, +our_clip}) {
    for (const auto& other : Tensors{ones({4}, mesh, {Shard(0), Shard(0)}), at::ones({4})}) {
      const Tensors parameters{with_gradient(ones({4}, mesh["dp"], {Shard(0)})),
                               with_gradient(other)};
      CHECK_EQ(clip(parameters), doctest::Approx(std::sqrt(8.0)));
      for (const auto& parameter : parameters) {
        assert_close(parameter.grad(), at::full({4}, 1 / std::sqrt(8.0)));
      }
    }
    const auto replicated = distribute_tensor(at::tensor({3.F, 4.F}), mesh["tp"], {Replicate()});
    CHECK_EQ(clip({with_gradient(replicated)}), doctest::Approx(5));
  }
}

TEST_CASE_RANKS("a row of pairs can be viewed as complex where a rank holds none of it", 2) {
  const auto row = distribute_tensor(counting({2, 1}), line_mesh(world), {Shard(1)}).t();
  assert_close(at::view_as_complex(row), at::view_as_complex(counting({1, 2})), kExact);
}

TEST_CASE_RANKS("index_reduce gives a contiguous result, with no index too", 2) {
  const auto table = distribute_tensor(counting({2, 4}), line_mesh(world), {Shard(0)}).t();
  const auto result = table.index_reduce(1, at::empty({0}, at::kLong), at::empty({4, 0}), "amin");
  assert_close(result.view(-1), counting({2, 4}).t().flatten(), kExact);
}

TEST_CASE_RANKS("a table cut by vocabulary is never whole, and nor is its gradient", 2, 4) {
  const auto mesh = plane_mesh(world);
  const auto tokens = at::tensor({0, 6, 3, 3, 1, 6, 2, 0}, at::kLong).view({4, 2});
  const auto table = at::randn({7, 3}).requires_grad_();
  const auto expected = at::embedding(table, tokens, /*padding_idx=*/1);
  backward_from(expected);

  const auto cut = distribute_tensor(table.detach(), mesh["tp"], {Shard(0)}).requires_grad_();
  const CollectiveRecorder recorder;
  const auto rows = at::embedding(cut, shard_batch(tokens, mesh["dp"]), /*padding_idx=*/1);
  CHECK(recorder.collectives().empty());
  backward_from(rows);
  CHECK_EQ(recorder.count(Collective::AllGather), 0);
  CHECK_EQ(local_part(cut.grad()).sizes(), local_part(cut).sizes());
  assert_close(rows, expected, kExact);
  assert_close(cut.grad(), table.grad());

  const auto eight = ones({8, 2}, mesh["tp"], {Shard(0)});
  for (const int64_t token : {99, 8, -1}) {
    CHECK_THROWS_AS(at::embedding(eight, at::tensor({token})), c10::IndexError);
  }
}

TEST_CASE_RANKS("a lookup that asks for a sparse gradient gets its values in a dense one", 2) {
  const auto mesh = line_mesh(world);
  const auto ids = at::tensor({0, 2, 2, 1}, at::kLong).view({2, 2});
  const auto look_up = [](const at::Tensor& table, const at::Tensor& rows) {
    const auto gradient_of = [&](const at::Tensor& found) {
      return torch::autograd::grad({found}, {table}, {counting(found.sizes())})[0].to_dense();
    };
    return at::stack(
        {gradient_of(F::embedding(rows, table, F::EmbeddingFuncOptions().sparse(true))),
         gradient_of(F::embedding_bag(rows, table, F::EmbeddingBagFuncOptions().sparse(true))),
         gradient_of(table.gather(0, rows, /*sparse_grad=*/true))});
  };
  const auto expected = look_up(counting({4, 2}).requires_grad_(), ids);
  for (const auto& placement : Placements{Replicate(), Shard(0), Shard(1)}) {
    const auto table = distribute_tensor(counting({4, 2}), mesh, {placement}).requires_grad_();
    assert_close(look_up(table, shard_batch(ids, mesh)), expected);
  }
  const auto rows = shard_batch(counting({4, 2}), mesh);
  assert_close(rows + counting({4, 2}).to_sparse(), counting({4, 2}) * 2, kExact);
  assert_throws([&] { rows.add_(counting({4, 2}).to_sparse()); }, {"full_tensor"});
}

TEST_CASE_RANKS("cross entropy over sharded classes equals one process", 2, 4) {
  const auto plane = plane_mesh(world);
  const std::vector<std::pair<DeviceMesh, Placements>> layouts{{line_mesh(world), {Shard(1)}},
                                                               {plane, {Shard(0), Shard(1)}}};
  const auto targets = at::tensor({4, -100, 0, 2, 3}, at::kLong);
  for (const auto& [mesh, placements] : layouts) {
    for (const double smoothing : {0.0, 0.1}) {
      const auto options = F::CrossEntropyFuncOptions().label_smoothing(smoothing);
      const auto logits = (at::randn({5, 5}) * 3).requires_grad_();
      const auto expected = F::cross_entropy(logits, targets, options);
      expected.backward();
      for (const bool is_stock : {false, true}) {
        INFO(to_string(placements), ", smoothing ", smoothing, ", stock ", is_stock);
        const auto cut = distribute_tensor(logits.detach(), mesh, placements).requires_grad_();
        const auto loss = is_stock ? F::cross_entropy(cut, targets, options)
                                   : cross_entropy(cut, targets, {.label_smoothing = smoothing});
        loss.backward();
        assert_close(loss, expected);
        assert_close(cut.grad(), logits.grad());
        CHECK((is_stock || placements_of(cut.grad()) == placements_of(cut)));
      }
    }
  }

  const auto wide = randn({3, 1000}, line_mesh(world), {Shard(1)}).requires_grad_();
  const CollectiveRecorder recorder;
  cross_entropy(wide, at::tensor({1, 999, 500}, at::kLong)).backward();
  REQUIRE_EQ(recorder.collectives().size(), 1);
  CHECK_EQ(recorder.collectives()[0].bytes, world.size() * 3 * 3 * 4);

  const auto six = zeros({1, 6}, line_mesh(world), {Shard(1)});
  CHECK_THROWS_AS(cross_entropy(six, at::tensor({99}, at::kLong)), c10::IndexError);
  CHECK_THROWS_AS(F::cross_entropy(six, at::tensor({99}, at::kLong)), c10::IndexError);
}

TEST_CASE_RANKS("attention is right where heads do not divide among ranks", 2, 4) {
  const auto mesh = line_mesh(world);
  const auto attend = [](const Tensors& x) {
    return Tensors{
        at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, true, {}, /*enable_gqa=*/true)};
  };
  for (const auto& [heads, kv_heads] : {std::pair(12, 3), {3, 3}, {4, 2}, {9, 3}}) {
    Tensors inputs;
    Tensors cut;
    for (const int count : {heads, kv_heads, kv_heads}) {
      inputs.push_back(at::randn({2, count, 5, 4}, at::kDouble).requires_grad_());
      cut.push_back(distribute_tensor(inputs.back().detach(), mesh, {Shard(1)}));
    }
    CHECK_EQ(compare_with_unsharded(attend, inputs, cut, {1e-9, 1e-10}), std::string());
  }

  // A rank with one head has a contiguous shard, but all ranks must take one branch of `reshape`.
  const auto whole = counting({2, 3, 4, 5});
  const auto result = distribute_tensor(whole, mesh, {Shard(1)}).transpose(1, 2) * 2;
  const auto expected = whole.transpose(1, 2) * 2;
  CHECK_EQ(result.strides(), expected.strides());
  assert_close(result.reshape({2, 4, 15}), expected.reshape({2, 4, 15}), kExact);
}

TEST_CASE_RANKS("totals and mean losses in half precision are rounded once", 2) {
  const auto halves = [&](const at::Tensor& values,
                          at::ScalarType dtype = at::kHalf) -> at::Tensor {
    return distribute_tensor(values.to(dtype), line_mesh(world), {Shard(0)});
  };
  // Each rank's own sum is past fp16's range in the first, and loses the 1 in the second.
  for (const auto& values : {halves(at::tensor({4e4, 4e4, -4e4, -4e4, 1.0})),
                             halves(at::tensor({512.0, 1.0, -512.0, 0.0}), at::kBFloat16)}) {
    const auto one = at::ones({}, values.scalar_type());
    for (const auto& total :
         {values.sum(), values.sum(0), values.nansum(), values.dot(at::ones_like(values)),
          values.vdot(at::ones_like(values))}) {
      assert_close(total, one, kExact);
    }
  }

  const auto guesses = halves(at::zeros({1024})).requires_grad_();
  (at::mse_loss(guesses, at::full({1024}, 2, at::kHalf)) * 16384).backward();
  assert_close(guesses.grad(), at::full({1024}, -64, at::kHalf), kExact);

  assert_close(at::nll_loss(halves(at::full({8192, 2}, -9.0)), at::zeros({8192}, at::kLong)),
               at::full({}, 9, at::kHalf), kExact);
}

TEST_CASE_RANKS("an fp16 average is in range though its sum is not", 2) {
  const auto mean = DistributedTensor::from_local(at::full({4}, 4e4, at::kHalf), line_mesh(world),
                                                  {Partial(ReduceOp::Avg)});
  for (const auto& placement : Placements{Replicate(), Shard(0)}) {
    assert_close(mean.redistribute({placement}), at::full({4}, 4e4, at::kHalf), kExact);
  }
}

TEST_CASE_RANKS("an output of a wider type gets the result with no rounding on the way", 2) {
  const auto halves = at::tensor({-300.F, 5.F, 301.F, 6.F}).view({2, 2}).to(at::kHalf);
  const auto into_floats = [](const Tensors& x) {
    Tensors outs{at::empty({0}), at::empty({0}), at::empty({0}), at::empty({0})};
    at::var_out(outs[0], x[0], at::IntArrayRef{0}, std::optional<at::Scalar>(1));
    at::std_out(outs[1], x[0], at::IntArrayRef{0}, std::optional<at::Scalar>(1));
    at::cat_out(outs[2], x);
    at::stack_out(outs[3], x);
    return outs;
  };
  const Tensors inputs{halves, at::full({2, 2}, 2049)};
  const auto expected = into_floats(inputs);
  const auto found = into_floats(
      {shard_batch(inputs[0], line_mesh(world)), shard_batch(inputs[1], line_mesh(world))});
  for (size_t index = 0; index < found.size(); ++index) {
    assert_close(found[index], expected[index]);
  }

  auto narrow = at::empty({0});
  at::var_out(narrow, shard_batch(counting({4}).to(at::kDouble) + 1e9, line_mesh(world)),
              at::IntArrayRef{0}, std::optional<at::Scalar>(1));
  assert_close(narrow, at::full({}, 5.0 / 3));
}

TEST_CASE_RANKS("a tensor and its lazy conjugate do not pass for replicas", 2) {
  const auto values = at::complex(counting({3}), counting({3}));
  assert_throws(
      [&] {
        distribute_tensor(world.rank() == 0 ? values : values.conj(), line_mesh(world), {Shard(0)});
      },
      {"differs from that on rank 0"});
}

TEST_CASE_RANKS("a constant has no spread, though its mean is rounded", 2, 3) {
  for (const double value : {0.1, 1234.567}) {
    const auto column = shard_batch(at::full({100, 2}, value), line_mesh(world));
    assert_close(column.std(at::IntArrayRef{0}), at::zeros({2}), kExact);
    assert_close(column.var(), at::zeros({}), kExact);
  }
}

TEST_SUITE_END();

}  // namespace tessera::testing
