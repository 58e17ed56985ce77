#include "support/common.h"

namespace tessera::testing {
namespace {

void check_products_by(const char* kernel, const World& world) {
  setenv("TESSERA_MATMUL", kernel, 1);
  const auto left = torch::randn({91, 93}).requires_grad_();
  const auto right = torch::randn({93, 93}).requires_grad_();
  const auto bias = torch::randn({93}).requires_grad_();
  const auto products = [](const Tensors& in) {
    return Tensors{in[0].mm(in[1]), in[0].mm(in[1].t()), in[1].t().mm(in[0].t()),
                   in[0].slice(1, 1).mm(in[1].slice(0, 1))};
  };
  const auto sums = [](const Tensors& in) {
    return Tensors{at::linear(in[0], in[1], in[2]), at::addmm(in[2], in[0], in[1], 2, 3),
                   at::addmm(in[0], in[0], in[1]), in[0].clone().addmm_(in[0], in[1])};
  };
  const auto batches = [](const Tensors& in) {
    return Tensors{in[0].bmm(in[1].mT()), in[0].mT().bmm(in[1][0].expand_as(in[1]))};
  };
  const auto batch = [] { return torch::randn({3, 50, 57}).requires_grad_(); };
  for (const int threads : {4, 1}) {
    at::set_num_threads(threads);
    CHECK(check_rule(batches, {batch(), batch()}, line_mesh(world), {1e-4, 1e-4}) == "");
  }
  CHECK(check_rule(products, {left, right}, line_mesh(world), {1e-4, 1e-4}) == "");
  CHECK(check_rule(sums, {left, right, bias}, line_mesh(world), {1e-4, 1e-4}) == "");
}

TEST_CASE_RANKS("products through oneDNN are right in every layout and memory order", 2) {
  check_products_by("onednn", world);
}

TEST_CASE_RANKS("products through our kernel are right in every layout and memory order", 2) {
  check_products_by("tessera", world);
}

TEST_CASE_RANKS("an unknown kernel for products is refused", 2) {
  setenv("TESSERA_MATMUL", "fastest", 1);
  assert_throws([&] { ones({128, 128}, line_mesh(world), {Shard(0)}).mm(torch::ones({128, 128})); },
                {"TESSERA_MATMUL must be"});
}

TEST_CASE_RANKS("large half-precision products are the exact ones, rounded once", 2) {
  // Sums of these integers are exact in fp32, and many are not in half precision.
  const auto left = torch::randint(-20, 21, {91, 93}, at::kDouble);
  const auto right = torch::randint(-20, 21, {93, 93}, at::kDouble);
  for (const auto dtype : {at::kBFloat16, at::kHalf}) {
    const auto rows = distribute_tensor(left.to(dtype), line_mesh(world), {Shard(0)});
    assert_close(rows.mm(right.to(dtype).t()), left.mm(right.t()).to(dtype), kExact);
    assert_close(rows.unsqueeze(0).bmm(right.to(dtype).unsqueeze(0))[0], left.mm(right).to(dtype),
                 kExact);
    assert_close(at::linear(rows, right.to(dtype), right[0].to(dtype)),
                 at::linear(left, right, right[0]).to(dtype), kExact);
  }
}

}  // namespace
}  // namespace tessera::testing
