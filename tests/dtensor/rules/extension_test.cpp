#include <torch/library.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

/// Reads raw memory, as a user's kernel does.
at::Tensor weighted_row_sums(const at::Tensor& matrix, const at::Tensor& weights) {
  const auto rows = matrix.accessor<float, 2>();
  auto sums = matrix.new_zeros({matrix.size(0)});
  for (int64_t row = 0; row < matrix.size(0); ++row) {
    for (int64_t column = 0; column < matrix.size(1); ++column) {
      sums.data_ptr<float>()[row] += rows[row][column] * weights.accessor<float, 1>()[column];
    }
  }
  return sums;
}

/// Folds each row, by its sum unless `how` is "max" or `factor` is imaginary.
at::Tensor fold_rows(const at::Tensor& matrix, std::string_view how, const at::Scalar& factor) {
  return how == "max" || factor.toComplexDouble().imag() != 0 ? matrix.amax(1) : matrix.sum(1);
}

Tensors call_row_sums(const Tensors& inputs) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("user::row_sums", "")
                             .typed<decltype(weighted_row_sums)>();
  return {op.call(inputs[0], inputs[1])};
}

}  // namespace

TORCH_LIBRARY(user, library) {
  library.def("row_sums(Tensor matrix, Tensor weights) -> Tensor");
  library.impl("row_sums", c10::kCPU, weighted_row_sums);
  library.def("fold_rows(Tensor matrix, str how, Scalar factor) -> Tensor");
  library.impl("fold_rows", c10::kCPU, fold_rows);
}

TEST_SUITE_BEGIN("extensions");

TEST_CASE_RANKS("a user's op takes the fallback until it has a rule, which can be checked", 4) {
  const auto mesh = plane_mesh(world);
  const Tensors inputs{counting({5, 3}), counting({3}) + 1};
  const Tensors cut{distribute_tensor(inputs[0], mesh, {Shard(0), Shard(1)}), inputs[1]};
  CollectiveRecorder recorder;
  assert_close(call_row_sums(cut)[0], inputs[0].mv(inputs[1]), kExact);
  CHECK(recorder.fallbacks() == std::vector<std::string>{"user::row_sums"});

  register_rule("user::row_sums", Rule("rc,c->r").linear_in_each());
  recorder.clear();
  const auto result = call_row_sums(cut)[0];
  CHECK_EQ(recorder.to_string(), std::string());
  CHECK_EQ(placements_of(result), Placements{Shard(0), Partial()});
  CHECK_EQ(check_rule(call_row_sums, inputs, mesh), std::string());
  CHECK_EQ(std::ranges::count(ops_with_rules(), "user::row_sums"), 1);

  for (const auto& wrong :
       {Rule("rc,c->r").reduces(ReduceOp::Max), Rule("rc,c->r").linear_in("matrix weights")}) {
    register_rule("user::row_sums", wrong);
    CHECK(check_rule(call_row_sums, inputs, mesh).starts_with("with inputs ["));
  }
  assert_throws([] { register_rule("user::missing", Rule()); }, {"no op \"user::missing\""});
  assert_throws([] { Rule("rc,c"); }, {"has no \"->\""});
  register_rule("user::row_sums", Rule("rc,c->r").linear_in("matrx"));
  assert_throws([&] { call_row_sums(cut); }, {"user::row_sums", "\"matrx\""});

  // An op may be defined after the first distributed tensor was made.
  torch::Library late(torch::Library::DEF, "late", std::nullopt, __FILE__, __LINE__);
  late.def("row_sums(Tensor matrix, Tensor weights) -> Tensor");
  late.impl("row_sums", c10::kCPU, weighted_row_sums);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("late::row_sums", "");
  assert_close(op.typed<decltype(weighted_row_sums)>().call(cut[0], cut[1]),
               inputs[0].mv(inputs[1]), kExact);
}

TEST_CASE_RANKS("a rule may depend on a string or a complex number", 2) {
  register_rule("user::fold_rows", [](const OpCall& call) {
    const bool takes_max = call["how"].toStringRef() == "max" ||
                           call["factor"].toScalar().toComplexDouble().imag() != 0;
    return Rule("rc->r").reduces(takes_max ? ReduceOp::Max : ReduceOp::Sum);
  });
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow("user::fold_rows", "")
                      .typed<decltype(fold_rows)>();
  const auto whole = counting({3, 4});
  const auto cut = distribute_tensor(whole, line_mesh(world), {Shard(1)});
  const c10::complex<double> real(1, 0);
  assert_close(op.call(cut, "sum", real), whole.sum(1), kExact);
  assert_close(op.call(cut, "max", real), whole.amax(1), kExact);
  assert_close(op.call(cut, "sum", c10::complex<double>(0, 1)), whole.amax(1), kExact);
}

TEST_CASE_RANKS("calls that differ only in where their None arguments stand are kept apart", 2) {
  const auto whole = counting({4, 4, 4});
  const auto cut = distribute_tensor(whole, line_mesh(world), {Shard(0)});
  const auto picks = torch::tensor({3, 0});
  using Indices = c10::List<std::optional<at::Tensor>>;
  for (const auto& indices :
       {Indices{std::nullopt, std::nullopt, picks}, Indices{picks, std::nullopt, std::nullopt}}) {
    assert_close(at::index(cut, indices), at::index(whole, indices), kExact);
  }
}

TEST_CASE_RANKS("leaves that get one gradient through their parts do not share its memory", 2) {
  const auto mesh = line_mesh(world);
  const auto first = ones({4}, mesh, {Shard(0)}, at::requires_grad());
  const auto second = ones({4}, mesh, {Shard(0)}, at::requires_grad());
  const auto left = torch::ones({2}).requires_grad_();
  const auto right = torch::ones({2}).requires_grad_();
  const auto joined = [&](const at::Tensor& part) {
    return DistributedTensor::from_local(part, mesh, {Shard(0)});
  };
  for (int pass = 0; pass < 2; ++pass) {
    (first.to_local() + second.to_local()).square().sum().backward();
    (joined(left) + joined(right)).square().sum().backward();
  }
  for (const auto& leaf : Tensors{first, second, left, right}) {
    assert_close(leaf.grad(), torch::full(leaf.sizes(), 8.0), kExact);
  }
}

TEST_CASE_RANKS("nor do they where other steps lie between them and their parts", 1, 2) {
  const auto mesh = line_mesh(world);
  const auto add = [](const Tensors& x) { return Tensors{x[0] + x[1]}; };
  for (const auto& placement : Placements{Replicate(), Shard(0)}) {
    const std::vector<std::function<at::Tensor(const Tensors&)>> sums{
        [](const Tensors& x) { return full_tensor(x[0]) + full_tensor(x[1]); },
        [](const Tensors& x) { return local_part(x[0] + 0) + local_part(x[1] + 0); },
        [&](const Tensors& x) {
          return local_map(add, x, mesh, {{placement}, {placement}}, {{placement}})[0];
        }};
    for (const auto& sum : sums) {
      const Tensors leaves{ones({4}, mesh, {placement}, at::requires_grad()),
                           ones({4}, mesh, {placement}, at::requires_grad())};
      for (int pass = 0; pass < 2; ++pass) {
        sum(leaves).square().sum().backward();
      }
      assert_close(leaves[0].grad(), torch::full({4}, 8.0), kExact);
    }
  }
}

TEST_CASE_RANKS("second derivatives pass through parts of sums, of averages and of replicas", 2) {
  const auto mesh = line_mesh(world);
  const auto curvature = [](const at::Tensor& value, const at::Tensor& leaf) {
    const auto slope = torch::autograd::grad({value.square().sum()}, {leaf}, {}, true, true)[0];
    return torch::autograd::grad({slope.sum()}, {leaf})[0];
  };
  const auto cut = ones({2}, mesh, {Shard(0)}, at::requires_grad());
  const Placements average{Partial(ReduceOp::Avg)};
  const auto mean = DistributedTensor::from_local(cut.to_local().mean(), mesh, average);
  assert_close(curvature(mean, cut), at::ones({2}));

  const auto leaf = torch::ones({2}).requires_grad_();
  for (const auto& placements : {Placements{Partial()}, average}) {
    const auto doubled = distribute_tensor(leaf, mesh, placements).to_local() * 2;
    assert_close(curvature(DistributedTensor::from_local(doubled, mesh, placements), leaf),
                 at::full({2}, 8.0));
  }

  const auto mapped =
      local_map([](const Tensors& x) { return Tensors{x[0] * 2, x[1] + 0}; }, {leaf, cut}, mesh,
                {{Replicate()}, {Shard(0)}}, {{Replicate()}, {Shard(0)}});
  assert_close(curvature(mapped[0], leaf), at::full({2}, 8.0));
}

TEST_CASE_RANKS("local_map runs on the parts and has the gradients of one process", 2, 4) {
  const auto mesh = plane_mesh(world);
  const auto kernel = [](const Tensors& x) {
    CHECK(std::ranges::none_of(x, is_distributed_tensor));
    return Tensors{x[0].tanh().mm(x[1]), x[2].square(), x[0] * x[2].sum()};
  };
  const auto mapped = [&](const Tensors& x) {
    if (!is_distributed_tensor(x[0])) {
      return kernel(x);
    }
    return local_map(kernel, x, mesh,
                     {{Shard(0), Shard(1)}, {Replicate(), Shard(0)}, {Replicate(), Replicate()}},
                     {{Shard(0), Partial()}, {Replicate(), Replicate()}, {Shard(0), Shard(1)}});
  };
  for (const int64_t rows : {1, 5}) {
    const Tensors inputs{at::randn({rows, 3}, at::kDouble).requires_grad_(),
                         at::randn({3, 4}, at::kDouble).requires_grad_(),
                         at::randn({2}, at::kDouble).requires_grad_()};
    CHECK_EQ(check_rule(mapped, inputs, mesh, {1e-9, 1e-10}, /*most_cases=*/16), std::string());
  }

  const auto same = [](const Tensors& x) { return x; };
  assert_throws([&] { local_map(same, {at::ones({2})}, mesh, {}, {}); },
                {"1 inputs", "placements for 0"});
  assert_throws([&] { local_map(same, {at::ones({2})}, mesh["tp"], {{Shard(0)}}, {}); },
                {"returned 1 results"});
}

TEST_CASE_RANKS("a foreach op that is not known takes the fallback", 2) {
  // As a later LibTorch might add it: neither elementwise, nor apart for each tensor of the list.
  const auto running_sums = [](at::TensorList tensors) {
    return Tensors{tensors[0].cumsum(0), (tensors[0] + tensors[1]).cumsum(0)};
  };
  torch::Library later(torch::Library::FRAGMENT, "aten", std::nullopt, __FILE__, __LINE__);
  later.def("_foreach_running_sums(Tensor[] self) -> Tensor[]");
  later.impl("_foreach_running_sums", c10::kCPU, running_sums);
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow("aten::_foreach_running_sums", "")
                      .typed<Tensors(at::TensorList)>();
  const auto whole = counting({5, 3});
  const at::Tensor rows = distribute_tensor(whole, line_mesh(world), {Shard(0)});
  const CollectiveRecorder recorder;
  const auto results = op.call({rows, rows});
  CHECK(recorder.fallbacks() == std::vector<std::string>{"_foreach_running_sums"});
  assert_close(results[0], whole.cumsum(0), kExact);
  assert_close(results[1], 2 * whole.cumsum(0), kExact);
}

TEST_SUITE_END();

}  // namespace tessera::testing
