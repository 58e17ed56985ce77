#include "support/common.h"

namespace tessera::testing {
namespace {

at::Tensor wide_leaf(at::IntArrayRef sizes) {
  return torch::randn(sizes, at::kDouble).requires_grad_();
}

/// The result, the gradients, and the gradients of those gradients' squares.
Tensors with_derivatives(const at::Tensor& result, const Tensors& leaves) {
  const auto seed = counting(result.sizes()).sin().to(at::kDouble);
  auto all = torch::autograd::grad({result}, leaves, {seed}, /*retain_graph=*/true);
  auto energy = result.square().sum();
  for (const auto& gradient :
       torch::autograd::grad({result.square().sum()}, leaves, {}, true, /*create_graph=*/true)) {
    energy = energy + gradient.square().sum();
  }
  std::ranges::copy(torch::autograd::grad({energy}, leaves), std::back_inserter(all));
  all.push_back(result);
  return all;
}

void assert_same_function(const at::Tensor& fused, const at::Tensor& formula,
                          const Tensors& leaves) {
  const auto expected = with_derivatives(formula, leaves);
  for (size_t index = 0; const auto& actual : with_derivatives(fused, leaves)) {
    assert_close(actual, expected[index++], {1e-10, 1e-10});
  }
}

TEST_CASE("fused ops equal their formulas, with first and second derivatives, on two threads") {
  at::set_num_threads(2);
  const auto input = wide_leaf({3, 50, 19});
  const auto weight = wide_leaf({19});
  const auto up = wide_leaf({50, 3, 19});
  assert_same_function(fused::rms_norm(input, weight, 0.1), at::rms_norm(input, {19}, weight, 0.1),
                       {input, weight});
  assert_same_function(fused::swiglu(input, up.transpose(0, 1)),
                       at::silu(input) * up.transpose(0, 1), {input, up});

  const auto heads = wide_leaf({3, 50, 2, 7});
  for (const auto& angles :
       {torch::randn({50, 3}, at::kDouble), torch::randn({3, 50, 3}, at::kDouble)}) {
    const auto parts = heads.split(3, -1);
    const auto turned =
        at::complex(parts[0], parts[1]) * at::polar(at::ones_like(angles), angles).unsqueeze(-2);
    assert_same_function(fused::rotate(heads, angles.cos(), angles.sin()),
                         at::cat({at::real(turned), at::imag(turned), parts[2]}, -1), {heads});
  }
  assert_throws([&] { fused::rotate(heads, weight, weight); }, {"do not fit"});
}

TEST_CASE("in half precision, the gradients of fused ops are rounded once") {
  const auto check = [](at::ScalarType dtype, const at::Tensor& first, const at::Tensor& second,
                        auto function) {
    const auto gradients = [&](at::ScalarType compute, bool create_graph) {
      const Tensors leaves{first.to(dtype).to(compute).requires_grad_(),
                           second.to(dtype).to(compute).requires_grad_()};
      return torch::autograd::grad({function(leaves[0], leaves[1]).sum()}, leaves, {}, true,
                                   create_graph);
    };
    const auto expected = gradients(at::kDouble, false);
    const Tolerance half_a_place{dtype == at::kHalf ? 0x1p-11 : 0x1p-8, 1e-6};
    for (const bool create_graph : {false, true}) {
      INFO(dtype, create_graph);
      for (size_t index = 0; const auto& actual : gradients(dtype, create_graph)) {
        assert_close(actual.to(at::kDouble), expected[index++], half_a_place);
      }
    }
  };
  for (const auto dtype : {at::kHalf, at::kBFloat16}) {
    // The square of 300 is past fp16's range.
    check(
        dtype, torch::tensor({{300.F, 1.F, 2.F, 3.F}}), torch::ones({4}),
        [](const auto& input, const auto& weight) { return fused::rms_norm(input, weight, 1e-6); });
    check(dtype, torch::linspace(-8, 8, 500), torch::ones({500}), fused::swiglu);
  }
}

TEST_CASE_RANKS("fused ops are right in every layout", 3) {
  const auto mesh = line_mesh(world);
  const auto normalize = [](const Tensors& in) {
    return Tensors{fused::rms_norm(in[0], in[1], 0.1)};
  };
  const auto gate = [](const Tensors& in) { return Tensors{fused::swiglu(in[0], in[1])}; };
  const auto turn = [](const Tensors& in) {
    return Tensors{fused::rotate(in[0], in[1].cos(), in[1].sin())};
  };
  CHECK(check_rule(normalize, {wide_leaf({2, 5, 4}), wide_leaf({4})}, mesh) == "");
  CHECK(check_rule(gate, {wide_leaf({2, 5}), wide_leaf({2, 5})}, mesh) == "");
  for (const auto& sizes : std::vector<std::vector<int64_t>>{{4, 2}, {1, 4, 2}, {2, 4, 2}}) {
    CHECK(check_rule(turn, {wide_leaf({2, 4, 2, 5}), torch::randn(sizes, at::kDouble)}, mesh) ==
          "");
  }
}

}  // namespace
}  // namespace tessera::testing
