// The device's kernels against their portable versions, which run on the CPU.

#include <tessera/runtime/kernels/table.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

/// Random values whose first element is not aligned, and whose rows have gaps if `has_gaps`.
at::Tensor awkward_values(const World& world, std::vector<int64_t> sizes, at::ScalarType dtype,
                          bool has_gaps = false) {
  const int64_t width = sizes.back();
  sizes.back() += has_gaps ? 3 : 0;
  const auto flat = torch::randn({c10::multiply_integers(sizes) + 1}).to(world.device(), dtype);
  return flat.slice(0, 1).view(sizes).narrow(-1, 0, width);
}

at::Tensor wide_on_host(const at::Tensor& tensor) {
  return tensor.to(at::kCPU, at::kDouble);
}

/// `actual` is `exact`, computed in fp32 and rounded once to `dtype`.
void assert_rounded(const at::Tensor& actual, const at::Tensor& exact, at::ScalarType dtype,
                    double absolute = 1e-5) {
  CHECK((actual.scalar_type() == dtype));
  const double half_a_place = dtype == at::kBFloat16 ? 0x1p-8 : dtype == at::kHalf ? 0x1p-11 : 0;
  assert_close(wide_on_host(actual), exact.to(at::kDouble), {half_a_place + 1e-5, absolute});
}

void check_norms(const World& world, int64_t rows, int64_t width, at::ScalarType dtype) {
  auto& table = detail::kernel_table();
  const auto device = world.device();
  const auto input = awkward_values(world, {rows, width}, at::kFloat, /*has_gaps=*/true);
  const auto bypass = awkward_values(world, {rows, width}, at::kFloat);
  const auto narrow = awkward_values(world, {rows, width}, dtype);
  const auto weight = awkward_values(world, {width}, at::kFloat);
  const auto wide = [](const at::Tensor& tensor) { return wide_on_host(tensor); };
  assert_rounded(table.rms_norm(device, input, weight, 0.1, dtype),
                 detail::rms_norm_by_ops(wide(input), wide(weight), 0.1, at::kDouble), dtype);

  const auto [sum, normed] = table.add_rms_norm(device, input, narrow, weight, 0.1, dtype);
  const auto forward =
      detail::add_rms_norm_by_ops(wide(input), wide(narrow), wide(weight), 0.1, at::kDouble);
  assert_rounded(sum, std::get<0>(forward), at::kFloat);
  assert_rounded(normed, std::get<1>(forward), dtype);

  const auto [through_norm, of_gains] =
      detail::rms_norm_backward_by_ops(wide(narrow), wide(input), wide(weight), 0.1);
  const double of_long_sum = 1e-5 * std::sqrt(static_cast<double>(rows) + 1);
  const auto alone = table.rms_norm_backward(device, narrow, input, weight, 0.1);
  assert_rounded(std::get<0>(alone), through_norm, at::kFloat);
  assert_rounded(std::get<1>(alone), of_gains, at::kFloat, of_long_sum);
  const auto [total, of_weight, of_branch] =
      table.add_rms_norm_backward(device, narrow, bypass, input, weight, 0.1, dtype);
  assert_rounded(total, through_norm + wide(bypass), at::kFloat);
  assert_rounded(of_weight, of_gains, at::kFloat, of_long_sum);
  assert_rounded(dtype == at::kFloat ? total : of_branch, through_norm + wide(bypass), dtype);
}

void check_gate(const World& world, int64_t rows, int64_t width, at::ScalarType dtype) {
  auto& table = detail::kernel_table();
  const auto gate = awkward_values(world, {rows, width}, dtype, /*has_gaps=*/true);
  const auto up = awkward_values(world, {width, rows}, dtype).t();
  const auto gradient = awkward_values(world, {1, width}, dtype).expand({rows, width});
  // The CPU has only the portable version of forward, which rounds twice.
  if (world.device().is_cuda()) {
    assert_rounded(table.swiglu(world.device(), gate, up),
                   detail::swiglu_by_ops(wide_on_host(gate), wide_on_host(up)), dtype);
  }
  const auto [of_gate, of_up] = table.swiglu_backward(world.device(), gradient, gate, up);
  const auto exact =
      detail::swiglu_backward_by_ops(wide_on_host(gradient), wide_on_host(gate), wide_on_host(up));
  assert_rounded(of_gate, std::get<0>(exact), dtype);
  assert_rounded(of_up, std::get<1>(exact), dtype);
}

void check_loss(const World& world, int64_t rows, int64_t width, at::ScalarType dtype) {
  auto& table = detail::kernel_table();
  // All are negative, so that a zero from past the end of a row would be the largest.
  const auto logits = awkward_values(world, {rows, width}, dtype, /*has_gaps=*/true).sub_(9);
  const auto statistics = table.logit_statistics(world.device(), logits, true);
  assert_rounded(statistics, detail::logit_statistics_by_ops(wide_on_host(logits), true),
                 at::kFloat);
  const auto column = [&] { return awkward_values(world, {rows, 1}, at::kFloat); };
  const detail::LogitGradient terms{logits,   statistics[0].unsqueeze(1),
                                    column(), column(),
                                    0.01,     torch::randint(width, {rows, 1}).to(world.device()),
                                    column()};
  assert_rounded(
      table.logit_gradient(world.device(), terms),
      detail::logit_gradient_by_ops({wide_on_host(logits), wide_on_host(terms.top),
                                     wide_on_host(terms.scales), wide_on_host(terms.upstream), 0.01,
                                     terms.columns.cpu(), wide_on_host(terms.at_targets)}),
      dtype);
}

void check_rotation(const at::Tensor& heads, const at::Tensor& angles) {
  for (const bool is_inverse : {false, true}) {
    assert_rounded(detail::kernel_table().rotate(heads.device(), heads, angles.cos(), angles.sin(),
                                                 is_inverse),
                   detail::rotate_by_ops(wide_on_host(heads), wide_on_host(angles).cos(),
                                         wide_on_host(angles).sin() * (is_inverse ? -1 : 1), false),
                   heads.scalar_type());
  }
}

void check_adam(const World& world, bool decouples_decay) {
  detail::AdamStep ours{.gradient_factor = at::full({}, 0.3, world.device()),
                        .rate = 0.1,
                        .beta1 = 0.9,
                        .beta2 = 0.999,
                        .epsilon = 1e-3,
                        .decay = 0.2,
                        .decouples_decay = decouples_decay};
  auto exact = ours;
  exact.gradient_factor = wide_on_host(ours.gradient_factor);
  // More tensors than one launch takes, of which some are empty.
  for (int64_t index = 0; index < 45; ++index) {
    using Step = detail::AdamStep;
    for (const auto list : {&Step::parameters, &Step::gradients, &Step::averages, &Step::squares}) {
      const auto values = awkward_values(world, {index % 9 * 5}, at::kFloat);
      (ours.*list).push_back(list == &Step::squares ? values.abs() : values);
      (exact.*list).push_back(wide_on_host((ours.*list).back()));
    }
    exact.steps.push_back(at::full({}, 1 + index, at::kFloat));
    ours.steps.push_back(exact.steps.back().to(world.device()));
    ours.copies.push_back(index % 2 == 0 ? at::empty_like(ours.parameters.back(), at::kBFloat16)
                                         : at::Tensor());
  }
  detail::kernel_table().adam(world.device(), ours);
  detail::adam_by_ops(exact);
  assert_rounded(at::cat(ours.parameters), at::cat(exact.parameters), at::kFloat, 1e-6);
  assert_rounded(at::cat(ours.averages), at::cat(exact.averages), at::kFloat, 1e-6);
  assert_rounded(at::cat(ours.squares), at::cat(exact.squares), at::kFloat, 1e-6);
  for (size_t index = 0; index < ours.copies.size(); index += 2) {
    assert_close(ours.copies[index], ours.parameters[index].to(at::kBFloat16), kExact);
  }
}

void check_random_values(const World& world, const detail::Region& region,
                         const detail::Sizes& sizes) {
  auto uniform = detail::Quantile::of([](const auto& level) {
    using std::floor;
    return 2 + 3 * floor(level * 256) / 256;
  });
  uniform.formula = {
      .kind = detail::Formula::Kind::Uniform, .shift = 2, .scale = 3, .steps = 256, .top = 5};
  const uint64_t key = 0xfedcba9876543210;
  for (const int64_t offset : {int64_t{0}, (int64_t{1} << 40) + 1}) {
    const auto expected = at::empty(detail::sizes_of(region));
    const auto made = at::empty_like(expected, world.device());
    for (const auto& quantile :
         {uniform, detail::bernoulli_quantile(0.3, 2), detail::normal_quantile(1, 2)}) {
      detail::fill_random_by_ops(expected, region, sizes, key, offset, quantile);
      detail::fill_random(made, region, sizes, key, offset, quantile);
      assert_close(made, expected, {0x1p-23, 0});
    }
    const auto [dropped, mask] =
        detail::kernel_table().dropout(world.device(), made, region, sizes, key, offset, 0.7);
    const auto exact = detail::dropout_by_ops(made.cpu(), region, sizes, key, offset, 0.7);
    assert_close(dropped, std::get<0>(exact), kExact);
    assert_close(mask, std::get<1>(exact), kExact);
  }
}

TEST_SUITE("kernels, on any device") {
  TEST_CASE_RANKS("kernels equal their portable versions on tails, offsets and empty shards", 1) {
    for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      for (const auto& [rows, width] : {std::pair(0, 16), {3, 1}, {9, 19}, {9, 64}, {2, 2101}}) {
        INFO(dtype, " ", rows, " x ", width);
        check_norms(world, rows, width, dtype);
        check_gate(world, rows, width, dtype);
        check_loss(world, rows, width, dtype);
      }
      const auto heads = awkward_values(world, {2, 3, 5, 33}, dtype).transpose(1, 2);
      check_rotation(heads, awkward_values(world, {5, 11}, at::kFloat));
      check_rotation(heads.narrow(3, 0, 32).contiguous(),
                     awkward_values(world, {2, 5, 16}, at::kFloat));
      check_rotation(heads.narrow(2, 0, 0), awkward_values(world, {5, 11}, at::kFloat));
    }
    // So many rows that a block of the norm's backward takes several.
    check_norms(world, 8200, 3, at::kBFloat16);
    check_adam(world, /*decouples_decay=*/false);
    check_adam(world, /*decouples_decay=*/true);
    check_random_values(world, {{{1, 2}, {3, 5}}, {{0, 3}}, {{1, 4}, {7, 20}}}, {5, 3, 21});
    check_random_values(world, {{{1, 3}}, {}}, {5, 3});
    check_random_values(world, {}, {});
  }

  TEST_CASE_RANKS("the loss's kernel takes rows with no class, and indices above 2^31", 1) {
    auto& table = detail::kernel_table();
    const auto options = at::dtype(at::kBFloat16).device(world.device());
    // Only two short rows of this memory are ever touched.
    const auto apart = at::empty_strided({2, 19}, {(int64_t{1} << 31) + 5, 1}, options);
    apart.copy_(torch::randn({2, 19}));
    for (const auto& logits :
         {apart, at::empty({3, 0}, options), at::full({2, 9}, -INFINITY, options)}) {
      assert_close(table.logit_statistics(world.device(), logits, false),
                   detail::logit_statistics_by_ops(logits.cpu(), false));
    }
  }
}

}  // namespace
}  // namespace tessera::testing
