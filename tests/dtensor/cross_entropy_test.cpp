#include <tessera/dtensor/support/memory_meter.h>

#include "support/common.h"

namespace tessera::testing {

TEST_CASE_RANKS("cross entropy over many rows is right, and never copies all the logits", 1, 2) {
  for (const auto& [dtype, kernels] :
       {std::pair(at::kFloat, "blas"), std::pair(at::kBFloat16, "blas"),
        std::pair(at::kFloat, "tessera"), std::pair(at::kBFloat16, "tessera")}) {
    INFO(dtype, kernels);
    setenv("TESSERA_MATMUL", kernels, 1);
    const auto values = torch::randn({701, 8191}).to(dtype);
    const auto targets = torch::randint(8191, {701}).masked_fill(torch::arange(701) % 9 == 0, -100);
    const auto whole = values.to(at::kDouble).requires_grad_();
    const auto expected = F::cross_entropy(
        whole, targets, F::CrossEntropyFuncOptions().label_smoothing(0.1).reduction(torch::kSum));
    expected.backward();

    const at::Tensor logits = distribute_tensor(values, line_mesh(world), {Shard(1)});
    logits.requires_grad_();
    const auto shard = static_cast<int64_t>(local_part(logits).nbytes());
    detail::MemoryMeter bytes;
    const auto loss =
        cross_entropy(logits, targets, {.label_smoothing = 0.1, .reduction = at::Reduction::Sum});
    CHECK(bytes.peak() < shard / 4);
    const auto gradient = torch::autograd::grad({loss}, {logits})[0];
    CHECK(bytes.peak() < shard + shard / 4);
    assert_close(loss, expected.to(at::kFloat));
    assert_close(gradient, whole.grad().to(dtype), {dtype == at::kFloat ? 1e-5 : 0x1p-7, 1e-9});
  }
}

}  // namespace tessera::testing
