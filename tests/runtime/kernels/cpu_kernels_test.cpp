#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/kernels/cpu/product.h>
#include <tessera/runtime/kernels/cpu/row_product.h>
#include <tessera/runtime/kernels/cpu/softmax.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/scoped_value.h>

#include "support/draw.h"

namespace tessera::testing {
namespace {

using detail::Matrix;

/// Runs the checks on each version of our kernels that this processor can run.
void for_each_version(const std::function<void()>& checks) {
  for (int set = static_cast<int>(detail::instructions()); set >= 0; --set) {
    INFO("instruction set ", set);
    const detail::ScopedValue in_use(detail::instructions(),
                                     static_cast<detail::Instructions>(set));
    checks();
  }
}

/// Small integers, whose sums are exact, as a view that is plain, transposed, spaced or broadcast.
at::Tensor strided_integers(Draw& draw, int64_t rows, int64_t columns) {
  const auto values = [](at::IntArrayRef sizes) {
    return torch::randint(-9, 10, sizes, at::kFloat);
  };
  switch (draw.below(6)) {
    case 0:
      return values({rows, columns, 2}).select(2, 1);
    case 1:
      return values({rows, 1}).expand({rows, columns});
    case 2:
    case 3:
      return values({columns, rows + 1}).slice(1, 1).t();
    default:
      return values({rows, columns + 3}).slice(1, 3);
  }
}

TEST_CASE_RANKS("our product is exact for any sizes and strides, and writes only its result", 1) {
  Draw draw(property_seed());
  const auto size = [&] { return draw.between(1, draw.one_of<int64_t>({8, 70, 70, 800})); };
  for_each_version([&] {
    for (int64_t index = 0; index < property_cases(150); ++index) {
      at::set_num_threads(draw.one_of({1, 2, 3, 4}));
      const auto left = strided_integers(draw, size(), size());
      const auto right = strided_integers(draw, left.size(1), size());
      const bool adds = draw.flag();
      INFO(left.sizes(), left.strides(), right.sizes(), right.strides());
      const auto inside = [](const at::Tensor& all) { return all.slice(0, 1, -1).slice(1, 1, -1); };
      const auto framed = counting({left.size(0) + 2, right.size(1) + 2});
      const auto expected = framed.clone();
      inside(expected).mul_(adds).add_(left.mm(right));
      if (!adds) {
        inside(framed).fill_(NAN);
      }
      multiply_in_parallel(Matrix::of(inside(framed)), Matrix::of(left), Matrix::of(right), adds);
      REQUIRE(framed.equal(expected));
    }
  });
}

TEST_CASE_RANKS("our product gives the same bits however its result is divided", 1, 3) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto left = torch::randn({131, 801});
  const auto right = torch::randn({801, 203});
  const auto laid_out = [&](const at::Tensor& values, const Placement& placement) -> at::Tensor {
    return distribute_tensor(values, line_mesh(world), {placement});
  };
  for_each_version([&] {
    at::set_num_threads(1);
    const auto whole = full_tensor(laid_out(left, Replicate()).mm(right));
    assert_close(whole, left.to(at::kDouble).mm(right.to(at::kDouble)).to(at::kFloat),
                 {1e-5, 1e-4});
    at::set_num_threads(4);
    assert_close(laid_out(left, Shard(0)).mm(right), whole, kExact);
    assert_close(left.mm(laid_out(right, Shard(1))), whole, kExact);
  });
}

TEST_CASE_RANKS("our product of one row is exact for any sizes, and writes only its result", 1) {
  Draw draw(property_seed());
  const auto size = [&] { return draw.between(1, draw.one_of<int64_t>({8, 70, 800, 800})); };
  for_each_version([&] {
    for (int64_t index = 0; index < property_cases(100); ++index) {
      at::set_num_threads(draw.one_of({1, 2, 3, 4}));
      const auto row = torch::randint(-9, 10, {1, size()}, at::kFloat);
      const auto right =
          torch::randint(-9, 10, {size(), row.size(1) + 3}, at::kFloat).slice(1, 3).t();
      INFO(right.sizes());
      const auto framed = counting({1, right.size(1) + 2});
      const auto expected = framed.clone();
      expected.slice(1, 1, -1).copy_(row.mm(right));
      detail::multiply_row(framed.data_ptr<float>() + 1, row.data_ptr<float>(), Matrix::of(right));
      REQUIRE(framed.equal(expected));
    }
  });
}

TEST_CASE("our exponential is right to two units in the last place") {
  const auto exponentials = [](const at::Tensor& values) {
    auto result = at::empty_like(values);
    detail::exponentiate({values.data_ptr<float>(), static_cast<size_t>(values.numel())}, 0,
                         result.data_ptr<float>());
    return result;
  };
  const auto values = torch::linspace(-86.5, 88, 1000003);
  for_each_version([&] {
    assert_close(exponentials(values).to(at::kDouble), values.to(at::kDouble).exp(), {0x1p-22, 0});
    assert_close(exponentials(torch::tensor({0.0F, -INFINITY, -3e38F, -104.0F, 89.0F, INFINITY})),
                 torch::tensor({1.0F, 0.0F, 0.0F, 0.0F, INFINITY, INFINITY}), kExact);
    CHECK(exponentials(torch::tensor({NAN})).isnan().item<bool>());
  });
}

TEST_CASE_RANKS("our attention and its gradients are those computed in double", 1, 2) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  Draw draw(property_seed());
  for_each_version([&] {
    for (int64_t index = 0; index < property_cases(30); ++index) {
      at::set_num_threads(draw.one_of({1, 3}));
      const int64_t batch = draw.between(1, 3);
      const int64_t kv_heads = draw.between(1, 3);
      const int64_t size = draw.one_of<int64_t>({1, 7, 32, 80});
      const auto heads = [&](int64_t count, int64_t length) {
        return draw.flag() ? torch::randn({batch, count, length, size})
                           : torch::randn({batch, length, count, size}).transpose(1, 2);
      };
      // The first case has enough keys for the largest blocks of queries.
      const bool is_long = index == 0;
      const int64_t keys = is_long ? 3100 : draw.between(1, draw.one_of<int64_t>({5, 100, 450}));
      const int64_t queries = is_long ? 301 : draw.flag() ? keys : draw.between(1, 120);
      const Tensors values{heads(kv_heads * draw.between(1, 3), queries), heads(kv_heads, keys),
                           heads(kv_heads, keys)};
      const bool is_causal = draw.flag();
      const auto scale = draw.one_of<std::optional<double>>({std::nullopt, 0.1});
      std::optional<at::Tensor> mask;
      if (!is_causal && draw.flag()) {
        mask = torch::rand({draw.one_of<int64_t>({1, batch}),
                            draw.one_of<int64_t>({1, values[0].size(1)}),
                            draw.one_of<int64_t>({1, queries}), keys}) < 0.5;
      }
      INFO(values[0].sizes(), values[1].sizes(), is_causal, mask.has_value());
      const auto attend = [&](const Tensors& in) {
        auto output =
            at::scaled_dot_product_attention(in[0], in[1], in[2], mask, 0, is_causal, scale,
                                             /*enable_gqa=*/true);
        backward_from(output);
        return output;
      };
      const Placement placement = Shard(draw.below(2));
      Tensors wide;
      Tensors cut;
      for (const auto& tensor : values) {
        wide.push_back(tensor.to(at::kDouble).requires_grad_());
        cut.push_back(distribute_tensor(tensor, line_mesh(world), {placement}));
        cut.back().requires_grad_();
      }
      assert_close(attend(cut), attend(wide).to(at::kFloat));
      for (size_t which = 0; which < values.size(); ++which) {
        assert_close(cut[which].grad(), wide[which].grad().to(at::kFloat), {1e-5, 2e-5});
      }
    }
  });
}

TEST_CASE_RANKS("our attention gives the same bits however its heads are divided", 1) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto attend = [&](const at::Tensor& query, const at::Tensor& key) {
    return full_tensor(at::scaled_dot_product_attention(
        distribute_tensor(query, line_mesh(world), {Replicate()}), key, key.flip(3), {}, 0,
        /*is_causal=*/true, {}, /*enable_gqa=*/true));
  };
  const auto query = torch::randn({1, 3, 211, 40});
  const auto key = torch::randn({1, 1, 211, 40});
  for_each_version([&] {
    at::set_num_threads(3);
    const auto together = attend(query, key);
    at::set_num_threads(1);
    for (int64_t head = 0; head < 3; ++head) {
      assert_close(attend(query.narrow(1, head, 1), key), together.narrow(1, head, 1), kExact);
    }
  });
}

TEST_CASE_RANKS("our attention follows logits that rise, fall or are hidden for many keys", 1) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto ramp = torch::linspace(-300, 300, 500);
  const auto hidden = torch::full({250}, -INFINITY);
  const auto mask = at::stack({ramp, -ramp, at::cat({hidden, torch::zeros({250})}),
                               at::cat({torch::zeros({250}), hidden}), at::cat({hidden, hidden})});
  // With queries of zero, the mask is the logits.
  const auto query = distribute_tensor(torch::zeros({1, 1, 5, 8}), line_mesh(world), {Replicate()});
  const auto value = torch::randn({1, 1, 500, 8});
  const auto expected = at::_safe_softmax(mask.to(at::kDouble), 1).matmul(value.to(at::kDouble));
  for_each_version([&] {
    assert_close(at::scaled_dot_product_attention(query, value, value, mask),
                 expected.to(at::kFloat));
  });
}

TEST_CASE_RANKS("our Adam is LibTorch's in double, and an element's place changes no bit", 1) {
  const auto start = torch::randn({4, 40007});
  start[3].abs_();
  const auto step_on = [](const at::Tensor& rows, bool decouples_decay) {
    const auto all = rows.clone(at::MemoryFormat::Contiguous);
    detail::kernel_table().adam(at::kCPU, {.parameters = {all[0]},
                                           .gradients = {all[1]},
                                           .averages = {all[2]},
                                           .squares = {all[3]},
                                           .steps = {torch::full({}, 3.0F)},
                                           .copies = {at::Tensor()},
                                           .gradient_factor = torch::full({}, 0.25F),
                                           .rate = 0.01,
                                           .beta1 = 0.9,
                                           .beta2 = 0.999,
                                           .epsilon = 1e-2,
                                           .decay = 0.1,
                                           .decouples_decay = decouples_decay});
    return all;
  };
  for (const bool decouples_decay : {false, true}) {
    const auto expected = step_on(start.to(at::kDouble), decouples_decay).to(at::kFloat);
    at::set_num_threads(3);
    for_each_version([&] {
      const auto whole = step_on(start, decouples_decay);
      assert_close(whole, expected);
      if (detail::kernel_table().adam.has_kernel_for(at::kCPU)) {
        assert_close(step_on(start.slice(1, 5, 28), decouples_decay), whole.slice(1, 5, 28),
                     kExact);
      }
    });
  }
}

TEST_CASE_RANKS("our SwiGLU is that in double, and an element's place changes no bit", 1) {
  const auto gate = at::cat({torch::randn({40001}) * 8, torch::tensor({-200.0F, 0.0F, 200.0F})});
  const auto up = torch::randn_like(gate);
  const auto slope = torch::randn_like(gate);
  const auto wide = [](const at::Tensor& values) { return values.to(at::kDouble); };
  const auto from = [&](int64_t first) {
    const auto& table = detail::kernel_table();
    const auto rest = [&](const at::Tensor& values) { return values.slice(0, first); };
    const auto [of_gate, of_up] =
        table.swiglu_backward(at::kCPU, rest(slope), rest(gate), rest(up));
    return at::stack({table.swiglu(at::kCPU, rest(gate), rest(up)), of_gate, of_up});
  };
  const auto [of_gate, of_up] = detail::swiglu_backward_by_ops(wide(slope), wide(gate), wide(up));
  const auto expected = at::stack({detail::swiglu_by_ops(wide(gate), wide(up)), of_gate, of_up});
  for_each_version([&] {
    assert_close(wide(from(0)), expected, {1e-5, 1e-6});
    assert_close(from(5), from(0).slice(1, 5), kExact);
  });
}

TEST_CASE_RANKS("our sum of squares counts each element once, on any number of threads", 1) {
  Tensors tensors{torch::randint(-9, 10, {301, 257}, at::kFloat).t(), torch::empty({0, 3})};
  for (const int64_t length : {1, 63, 128, 129}) {
    tensors.push_back(torch::randint(1, 10, {length}, at::kFloat));
  }
  double expected = 0;
  for (const auto& tensor : tensors) {
    expected += tensor.to(at::kDouble).square().sum().item<double>();
  }
  for_each_version([&] {
    for (const int threads : {3, 1}) {
      at::set_num_threads(threads);
      CHECK(detail::kernel_table().sum_of_squares(at::kCPU, tensors).item<double>() == expected);
    }
  });
}

TEST_CASE_RANKS("our attention keeps its digits in large heads", 1) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  for_each_version([&] {
    for (const int64_t size : {80, 128, 256}) {
      CAPTURE(size);
      // Few keys, so that no error of a logit is averaged away.
      const auto all = torch::randn({3, 40, 25, 8, size});
      const auto wide = all.to(at::kDouble);
      const auto query = distribute_tensor(all[0], line_mesh(world), {Replicate()});
      assert_close(at::scaled_dot_product_attention(query, all[1], all[2]),
                   at::scaled_dot_product_attention(wide[0], wide[1], wide[2]).to(at::kFloat));
    }
  });
}

TEST_CASE_RANKS("attention in half precision rounds as in one process, with our kernels too", 2) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto attend = [](const Tensors& heads) {
    return Tensors{at::scaled_dot_product_attention(heads[0], heads[0], heads[0])};
  };
  for (const auto dtype : {at::kBFloat16, at::kHalf}) {
    const auto heads = torch::randn({2, 2, 70, 32}).to(dtype).requires_grad_();
    const Tensors by_batch{distribute_tensor(heads, line_mesh(world), {Shard(0)})};
    CHECK_EQ(compare_with_unsharded(attend, {heads}, by_batch, kExact), std::string());
  }
}

TEST_CASE_RANKS("our attention and cross entropy treat infinities and NaN as LibTorch does", 1) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto agree = [](const at::Tensor& actual, const at::Tensor& expected) {
    return at::allclose(full_tensor(actual), expected, 1e-5, 1e-6, /*equal_nan=*/true);
  };
  for_each_version([&] {
    for (const float odd : {-INFINITY, INFINITY, NAN, 1e30F}) {
      CAPTURE(odd);
      const auto values = torch::rand({4, 19}) + 1;
      values[0].fill_(odd);
      values[1][2] = odd;
      values[2][18] = odd;
      const auto targets = torch::full({4}, 5, at::kLong);
      CHECK(agree(cross_entropy(values, targets, {.reduction = at::Reduction::None}),
                  at::cross_entropy_loss(values, targets, {}, at::Reduction::None)));

      // With a query of one, the keys are the logits.
      const auto query = torch::ones({4, 1, 1, 1});
      const auto key = values.view({4, 1, 19, 1});
      const auto value = torch::randn({4, 1, 19, 1});
      const auto output = at::scaled_dot_product_attention(
          distribute_tensor(query, line_mesh(world), {Replicate()}), key, value);
      const auto weights = at::_safe_softmax(values, 1).view_as(value);
      CHECK(agree(output, (weights * value).sum(2, /*keepdim=*/true)));
    }
  });
}

}  // namespace
}  // namespace tessera::testing
