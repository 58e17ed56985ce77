#include <tessera/runtime/support/memory_meter.h>

#include "plans/networks.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

struct TwoTables : torch::nn::Module {
  explicit TwoTables(bool bias) : mlp(register_module("mlp", Mlp(8, 12, 12, bias))) {}
  at::Tensor forward(const at::Tensor& tokens) { return mlp(first(tokens) + second(tokens)); }

  nn::Embedding first = register_module("first", nn::Embedding(24, 8));
  nn::Embedding second = register_module("second", nn::Embedding(24, 8));
  Mlp mlp;
};

/// Six heads of four channels, whose rows are ordered as (q, k, v) x head, or as head x (q, k, v).
struct FusedAttention : torch::nn::Module {
  explicit FusedAttention(bool by_head) : by_head(by_head) {}

  at::Tensor forward(const at::Tensor& input) {
    const auto fused = qkv(input);
    auto parts = by_head ? fused.unflatten(2, {6, 3, 4}).unbind(3) : fused.chunk(3, 2);
    for (auto& part : parts) {
      part = part.reshape({input.size(0), input.size(1), 6, 4}).transpose(1, 2);
    }
    const auto angles = counting({input.size(1), 4}).to(input.device());
    const auto rotate = [&](const at::Tensor& heads) {
      return heads * angles.cos() +
             at::cat({-heads.slice(3, 2), heads.slice(3, 0, 2)}, 3) * angles.sin();
    };
    const auto mixed =
        at::scaled_dot_product_attention(rotate(parts[0]), rotate(parts[1]), parts[2], {}, 0, true);
    return out(mixed.transpose(1, 2).flatten(2));
  }

  bool by_head;
  nn::Linear qkv = register_module("qkv", nn::Linear(10, 72));
  nn::Linear out = register_module("out", nn::Linear(24, 10));
};

void check_part(const at::Tensor& tensor, const at::Tensor& whole, int64_t dim,
                const World& world) {
  assert_close(local_part(tensor), whole.chunk(world.size(), dim)[world.rank()], {1e-5, 1e-5});
}

}  // namespace

TEST_SUITE("column and row parallel, on any device") {
  TEST_CASE_RANKS("named linear layers take and give full tensors", 2, 4) {
    for (const int64_t dim : {0, 1}) {
      for (const bool bias : {true, false}) {
        INFO("dim ", dim, ", bias: ", bias);
        auto [model, reference] = twins([&] { return Mlp(12, 16, 8, bias); });
        (dim == 0 ? column_parallel : row_parallel)(*model, {"up", "down"}, line_mesh(world), {});
        check_against(model, reference, torch::randn({2, 12}));
        for (const auto& [ours, theirs] :
             {std::pair(model->up, reference->up), std::pair(model->down, reference->down)}) {
          check_part(ours->weight.grad(), theirs->weight.grad(), dim, world);
          if (bias && dim == 0) {
            check_part(ours->bias.grad(), theirs->bias.grad(), 0, world);
          } else if (bias) {
            assert_close(local_part(ours->bias.grad()), theirs->bias.grad());
          }
        }
      }
    }
  }

  TEST_CASE_RANKS("embeddings shard by vocabulary or by feature and mix with linear layers", 2, 4) {
    const auto mesh = line_mesh(world);
    for (const int64_t dim : {0, 1}) {
      auto [table, whole] = twins([] { return nn::Embedding(24, 8); });
      (dim == 0 ? column_parallel : row_parallel)(*table, {""}, mesh, {});
      check_against(table, whole, torch::randint(24, {5, 7}));
      check_part(table->weight, whole->weight, dim, world);
      check_part(table->weight.grad(), whole->weight.grad(), dim, world);
    }
    for (const bool bias : {true, false}) {
      auto [model, reference] = twins([&] { return Hooked<TwoTables>(bias); });
      column_parallel(*model, {"first", "mlp.up"}, mesh);
      row_parallel(*model, {"second", "mlp.down"}, mesh);
      check_against(model, reference, torch::randint(24, {5, 7}));
    }
  }

  TEST_CASE_RANKS("a column layer and a row layer need one all-reduce each way", 2, 3) {
    for (const int64_t hidden : {24, 5, 1}) {
      INFO("hidden width ", hidden);
      auto [model, reference] = twins([&] { return Mlp(4, hidden, 4); });
      column_parallel(*model, {"up"}, line_mesh(world));
      row_parallel(*model, {"down"}, line_mesh(world));
      const auto traffic = check_against(model, reference, torch::randn({6, 3, 4}));
      CHECK(traffic.forward == "all_reduce");
      CHECK(traffic.backward == "all_reduce");
    }
  }

  TEST_CASE_RANKS("fused-QKV attention needs one all-reduce each way", 2, 4) {
    const auto mesh = line_mesh(world);
    for (const bool by_head : {false, true}) {
      INFO("rows ordered by head: ", by_head);
      auto [model, reference] = twins([&] { return Hooked<FusedAttention>(by_head); });
      column_parallel(*model, {"qkv"}, mesh,
                      by_head ? ShardOptions{.unit = 12} : ShardOptions{.blocks = 3, .unit = 4});
      row_parallel(*model, {"out"}, mesh, {.unit = 4});
      const auto traffic = check_against(model, reference, torch::randn({2, 5, 10}));
      CHECK(traffic.forward == "all_reduce");
      CHECK(traffic.backward == "all_reduce");

      // Cuts that ignore the heads cost more, and give the same numbers.
      auto [naive, naive_reference] = twins([&] { return Hooked<FusedAttention>(by_head); });
      column_parallel(*naive, {"qkv"}, mesh);
      row_parallel(*naive, {"out"}, mesh);
      check_against(naive, naive_reference, torch::randn({2, 5, 10}));
    }
  }

  TEST_CASE_RANKS("a full state dict goes out and into layers built without memory", 2) {
    const auto mesh = line_mesh(world);
    Mlp reference(64, 256, 64);
    detail::MemoryMeter bytes;
    auto model = [&] {
      const DeferredInit deferred(mesh);
      return Mlp(64, 256, 64);
    }();
    column_parallel(*model, {"up"}, mesh);
    row_parallel(*model, {"down"}, mesh);
    CHECK(bytes.now() < 4096);
    load_full_state_dict(*model, state_dict(*reference));
    check_against(model, reference, torch::randn({3, 2, 64}));

    auto state = full_state_dict(*model);
    CHECK(state.size() == 4);
    for (const auto& [name, tensor] : state_dict(*reference)) {
      CHECK_FALSE(is_distributed_tensor(state.at(name)));
      assert_close(state.at(name), tensor, kExact);
      state.at(name).zero_();
    }
    state.erase("up.bias");
    state["extra"] = torch::ones({1});
    state["down.bias"] = torch::ones({3});
    assert_throws([&] { load_full_state_dict(*model, state); },
                  {"up.bias is missing", "extra is surplus", "down.bias has shape [3], not [64]"});
    assert_params_equal(*model, *reference);
  }

  TEST_CASE_RANKS("a model that was trained and dropped leaves nothing behind", 2) {
    const auto mesh = line_mesh(world);
    const auto token = std::make_shared<int>();
    detail::MemoryMeter bytes;
    for (int trial = 0; trial < 50; ++trial) {
      Mlp model(64, 64, 64);
      column_parallel(*model, {"down"}, mesh);
      register_forward_hook(*model, [token](Tensors& /*outputs*/) {});
      model(torch::randn({3, 64}).to(device_of(*model))).sum().backward();
    }
    CHECK(bytes.now() < 1024);
    CHECK(token.use_count() < 5);
  }
}

}  // namespace tessera::testing
