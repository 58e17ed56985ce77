#include <ATen/record_function.h>

#include <tessera/runtime/kernels/cpu/product.h>
#include <tessera/runtime/kernels/products.h>
#include <tessera/runtime/support/memory_meter.h>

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

/// The products that LibTorch computes on plain tensors, such as shards, while `program` runs.
std::vector<std::string> libtorch_products_in(const std::function<void()>& program) {
  static std::vector<std::string> names;
  names.clear();
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const std::string name = call.name();
    const bool is_product = name == "aten::mm" || name == "aten::addmm" || name == "aten::bmm" ||
                            name == "mkldnn::_linear_pointwise";
    if (is_product && std::ranges::none_of(call.inputs(), [](const c10::IValue& input) {
          return input.isTensor() && is_distributed_tensor(input.toTensor());
        })) {
      names.push_back(name);
    }
    return nullptr;
  };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(note).needsInputs(true));
  program();
  at::removeCallback(handle);
  return names;
}

TEST_CASE_RANKS("TESSERA_MATMUL decides whose kernel computes a large product", 2) {
  const std::map<std::string, std::vector<std::string>> expected{
      {"blas", {"aten::mm", "aten::addmm", "aten::bmm"}},
      {"onednn", {"mkldnn::_linear_pointwise", "mkldnn::_linear_pointwise", "aten::bmm"}},
      {"tessera", {}}};
  // The choice is cached with the op's layouts, so each setting gets a shape of its own.
  int64_t count = 91;
  for (const auto& [setting, products] : expected) {
    CAPTURE(setting);
    setenv("TESSERA_MATMUL", setting.c_str(), 1);
    const auto rows = randn({++count, 93}, line_mesh(world), {Shard(0)});
    const auto right = torch::randn({93, 93});
    CHECK(libtorch_products_in([&] {
            rows.mm(right);
            at::addmm(right[0], rows, right);
            rows.unsqueeze(0).bmm(right.unsqueeze(0));
          }) == products);
  }
  const auto small = ones({4, 4}, line_mesh(world), {Shard(0)});
  CHECK(libtorch_products_in([&] { small.mm(torch::ones({4, 4})); }).size() == 1);
}

TEST_CASE_RANKS("our kernel takes a Linear's product for one token, in every layout", 2) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto row = torch::randn({1, 201});
  const auto weight = torch::randn({171, 201});
  const auto bias = torch::randn({171});
  const auto shards = distribute_tensor(weight, line_mesh(world), {Shard(0)});
  const auto whole = distribute_tensor(weight, line_mesh(world), {Replicate()});
  assert_close(at::linear(row, shards, bias), full_tensor(at::linear(row, whole, bias)), kExact);
  // This is a second call, since the first finds the result's strides by a product with no data.
  CHECK(libtorch_products_in([&] { at::linear(row, shards, bias); }).empty());
  const auto linear = [](const Tensors& in) {
    return Tensors{at::linear(in[0], in[1]), at::linear(in[0], in[1], in[2])};
  };
  CHECK(check_rule(linear, {row.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()},
                   line_mesh(world), {1e-4, 1e-4}) == "");
}

TEST_CASE_RANKS("a user's rule for a product keeps our kernel", 2) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto left = torch::randn({91, 93});
  const auto right = torch::randn({93, 93});
  const auto expected = torch::empty({91, 93});
  detail::multiply(detail::Matrix::of(expected), detail::Matrix::of(left),
                   detail::Matrix::of(right));
  const auto rows = distribute_tensor(left, line_mesh(world), {Shard(0)});
  int own_calls = 0;
  const auto counted = [&](OpCall& local) {
    ++own_calls;
    local.run();
  };
  for (const auto& rule : {Rule("m_,_n->mn"), Rule("m_,_n->mn").locally(counted)}) {
    register_rule("aten::mm", rule);
    at::Tensor product;
    CHECK(libtorch_products_in([&] { product = rows.mm(right); }).empty());
    assert_close(product, expected, kExact);
  }
  CHECK(own_calls == 1);
}

TEST_CASE_RANKS("our kernel writes a product to its place, with no copy of it", 1) {
  setenv("TESSERA_MATMUL", "tessera", 1);
  const auto left = torch::randint(-9, 10, {91, 93}, at::kFloat);
  const auto right = torch::randint(-9, 10, {93, 95}, at::kFloat);
  const auto result = torch::full({91, 95}, NAN);
  {
    const detail::MemoryMeter bytes;
    detail::write_product(result, left, right);
    detail::write_product(result, left, right, /*adds=*/true);
    CHECK(bytes.peak() < 4 * result.numel());
  }
  assert_close(result, 2 * left.mm(right), kExact);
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
