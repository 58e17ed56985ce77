#include <tessera/runtime/kernels/table.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

TEST_CASE("a row takes the last kernel that suits, on its device alone and never in a dry run") {
  detail::KernelRow<std::string(int)> row([](int) -> std::string { return "portable"; });
  row.add(at::kCPU, {[](int) -> std::string { return "general"; }});
  row.add(at::kCPU, {.run = [](int) -> std::string { return "even"; },
                     .suits = [](int number) { return number % 2 == 0; },
                     .rehearse = [](int) -> std::string { return "rehearsed"; }});
  CHECK(row(at::kCPU, 1) == "general");
  CHECK(row(at::kCPU, 2) == "even");
  CHECK(row(at::kCUDA, 2) == "portable");
  CHECK(row.has_kernel_for(at::kCPU));
  CHECK_FALSE(row.has_kernel_for(at::kCUDA));
  const detail::ScopedValue dry_run(detail::skips_values, true);
  CHECK(row(at::kCPU, 1) == "portable");
  CHECK(row(at::kCPU, 2) == "rehearsed");
}

TEST_SUITE("the kernel table, on any device") {
  TEST_CASE_RANKS("a kernel that is added for a device runs on the shards there", 2) {
    static std::vector<int64_t> seen_sizes;
    const auto noting = [](const at::Tensor& input, const at::Tensor& weight, double epsilon,
                           at::ScalarType dtype) {
      seen_sizes = input.sizes().vec();
      return detail::rms_norm_by_ops(input, weight, epsilon, dtype);
    };
    detail::kernel_table().rms_norm.add(world.device().type(), {noting});
    const auto whole = counting({6, 5}).sin().to(world.device()).requires_grad_();
    const auto weight = counting({5}).to(world.device());
    const auto result =
        fused::rms_norm(distribute_tensor(whole, line_mesh(world), {Shard(0)}), weight, 1e-5);
    CHECK(seen_sizes == std::vector<int64_t>{3, 5});
    const auto expected = at::rms_norm(whole, {5}, weight, 1e-5);
    assert_close(result, expected);
    assert_close(torch::autograd::grad({result.sum()}, {whole})[0],
                 torch::autograd::grad({expected.sum()}, {whole})[0]);
  }
}

}  // namespace
}  // namespace tessera::testing
