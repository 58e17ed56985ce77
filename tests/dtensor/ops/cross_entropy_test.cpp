#include <tessera/runtime/support/memory_meter.h>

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

TEST_CASE_RANKS("cross entropy reads only the logits, whatever lies between their rows", 1) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  at::set_num_threads(1);
  // So many classes that rows are taken two at a time, and the last by itself.
  constexpr int64_t kClasses = 50257;
  const auto targets = torch::randint(kClasses, {3});
  const auto wide = (counting({3, 2, kClasses + 47}) * 0.37).sin() * 3;
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const auto spaced = wide.to(dtype).select(1, 1).slice(1, 0, kClasses);
    for (const auto& values : {spaced, spaced[0].expand({3, kClasses})}) {
      INFO(dtype, values.strides());
      const auto exact = values.to(at::kDouble).requires_grad_();
      const auto expected = at::cross_entropy_loss(exact, targets, {}, at::Reduction::None);
      expected.sum().backward();
      const auto logits = values.detach().requires_grad_();
      const auto losses = cross_entropy(logits, targets, {.reduction = at::Reduction::None});
      assert_close(losses, expected.to(at::kFloat));
      losses.sum().backward();
      assert_close(logits.grad(), exact.grad().to(dtype),
                   {dtype == at::kFloat ? 1e-5 : 0x1p-7, 1e-9});
    }
  }
}

TEST_CASE_RANKS("cross entropy of plain logits may be added to a distributed loss", 2) {
  const auto loss = [](const Tensors& in) {
    return Tensors{cross_entropy(full_tensor(in[0]), torch::arange(4)) + in[0].square().sum()};
  };
  for (const auto* kernels : {"blas", "tessera"}) {
    setenv("TESSERA_MATMUL", kernels, 1);
    CHECK_EQ(check_rule(loss, {counting({4, 6}).sin().requires_grad_()}, line_mesh(world)),
             std::string());
  }
}

}  // namespace tessera::testing
