// Distributed tensors in one page. Run it with: tessera run -n 2 tensor_tour

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

namespace {

void expect_same(const at::Tensor& distributed, const at::Tensor& plain) {
  TORCH_CHECK(full_tensor(distributed).allclose(plain, 1e-4, 1e-5), "differs from one process");
}

void tour(const World& world) {
  const DeviceMesh mesh(world, {{"x", world.size()}});
  const auto say = [&](const auto& text) {
    if (world.rank() == 0) {
      std::cout << text << '\n';
    }
  };

  // Every rank has the same seed, and so the same plain tensors.
  const auto left = torch::randn({5, 4}, world.device());
  const auto right = torch::randn({4, 3}, world.device());

  const auto rows = distribute_tensor(left, mesh, {Shard(0)});
  const auto columns = rows.redistribute({Shard(1)});  // One all-to-all.
  const at::Tensor mine = rows.to_local();             // This rank's rows.
  const at::Tensor whole = columns.full_tensor();      // One all-gather.
  say(rows.picture());
  expect_same(DistributedTensor::from_local(mine, mesh, {Shard(0)}), left);
  expect_same(whole, left);

  // Any op works. Cutting the inner dim of a product leaves a sum that is not yet taken.
  const DistributedTensor product(columns.mm(right));
  say(product.describe());
  expect_same(product, left.mm(right));

  // The recorder shows what an op needed: ReLU must have that sum.
  {
    const CollectiveRecorder recorder;
    const auto activation = product.relu();
    say(recorder.to_string());
    expect_same(activation, left.mm(right).relu());
  }

  // Strict mode makes such communication an error, unless the program asks for it.
  {
    const StrictMode strict;
    expect_same(product.redistribute({Replicate()}).relu(), left.mm(right).relu());
  }

  // Gradients flow to plain and distributed tensors alike.
  const auto weight = right.clone().requires_grad_();
  const auto reference = right.clone().requires_grad_();
  rows.mm(weight).tanh().mean().backward();
  left.mm(reference).tanh().mean().backward();
  expect_same(weight.grad(), reference.grad());

  // Random values depend on the seed, and never on the layout.
  manual_seed(7);
  const auto by_rows = randn({5, 4}, mesh, {Shard(0)});
  manual_seed(7);
  const auto by_columns = randn({5, 4}, mesh, {Shard(1)});
  expect_same(by_rows, by_columns.full_tensor());

  // local_map hands this rank's parts, as plain tensors, to code that knows no mesh.
  const auto kernel = [](const Tensors& parts) { return Tensors{parts[0].mm(parts[1])}; };
  const auto mapped =
      local_map(kernel, {rows, right}, mesh, {{Shard(0)}, {Replicate()}}, {{Shard(0)}});
  expect_same(mapped[0], left.mm(right));
  say("Every result equals that of one process.");
}

}  // namespace

int main() {
  return run_main([] { tour(World::from_environment()); });
}
