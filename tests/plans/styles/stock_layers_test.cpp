#include "plans/networks.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

namespace stock = torch::nn;

template <typename Impl>
using Stock = stock::ModuleHolder<Impl>;

/// A convolution, two norms, a grouped convolution and a transposed one.
struct Convolutions : stock::Module {
  at::Tensor forward(const at::Tensor& images) {
    return last(grouped(group_norm(norm(first(images)).relu())));
  }

  stock::Conv2d first = register_module("first", stock::Conv2d(3, 12, 3));
  stock::BatchNorm2d norm = register_module("norm", stock::BatchNorm2d(12));
  stock::GroupNorm group_norm = register_module("group_norm", stock::GroupNorm(6, 12));
  stock::Conv2d grouped =
      register_module("grouped", stock::Conv2d(stock::Conv2dOptions(12, 18, 1).groups(6)));
  stock::ConvTranspose2d last = register_module("last", stock::ConvTranspose2d(18, 2, 2));
};

/// Its weights are no layers' own, and are stored as [inputs, outputs].
struct BareWeights : stock::Module {
  at::Tensor forward(const at::Tensor& input) const {
    return input + (input.matmul(gate).sigmoid() * input.matmul(up)).matmul(down);
  }

  at::Tensor gate = register_parameter("gate", torch::randn({4, 7}));
  at::Tensor up = register_parameter("up", torch::randn({4, 7}));
  at::Tensor down = register_parameter("down", torch::randn({7, 4}));
};

struct CrossAttention : stock::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto memory = input.slice(0, 1).slice(2, 0, 5).cos();
    return std::get<0>(attention(input, memory, memory));
  }

  stock::MultiheadAttention attention = register_module(
      "attention", stock::MultiheadAttention(
                       stock::MultiheadAttentionOptions(8, 4).kdim(5).vdim(5).add_bias_kv(true)));
};

auto encoder_layer() {
  return stock::TransformerEncoderLayer(
      stock::TransformerEncoderLayerOptions(16, 4).dim_feedforward(22).dropout(0));
}

ParallelPlan encoder_layer_plan() {
  return {{"self_attn", ColwiseParallel()},
          {"self_attn", RowwiseParallel()},
          {"linear1", ColwiseParallel()},
          {"linear2", RowwiseParallel()}};
}

void check_convolutions(const DeviceMesh& mesh, bool is_training, bool places_norm) {
  INFO("training: ", is_training, ", with a style on the batch norm: ", places_norm);
  auto [model, reference] = twins([&] {
    Stock<Convolutions> made;
    made->norm->running_mean.normal_();
    made->norm->running_var.uniform_(1, 2);
    made->train(is_training);
    return made;
  });
  ParallelPlan plan{{"first", ColwiseParallel()},
                    {"group_norm", ShardParameter("*", Shard(0))},
                    {"grouped", ColwiseParallel()},
                    {"last", RowwiseParallel()}};
  if (places_norm) {
    plan.emplace_back("norm", ColwiseParallel());
  }
  parallelize_module(*model, mesh, plan);
  const CollectiveRecorder recorder;
  const auto traffic = check_against(model, reference, torch::randn({2, 3, 4, 4}) / 2);
  if (places_norm) {
    CHECK(traffic.forward == "all_reduce");
    CHECK(traffic.backward == "all_reduce");
  } else {
    // Only statistics are gathered, and never the 2 x 12 x 2 x 2 activations.
    CHECK(std::ranges::none_of(recorder.collectives(), [](const CollectiveRecord& record) {
      return record.op != "full_tensor" && record.kind == Collective::AllGather &&
             record.bytes >= 96 * 4;
    }));
  }
  assert_close(model->norm->running_var, reference->norm->running_var);
}

}  // namespace

TEST_CASE_RANKS("stock convolutions are sharded by channel", 3) {
  const auto mesh = line_mesh(world);
  SUBCASE("convolutions and norms stay sharded by channel") {
    for (const bool is_training : {true, false}) {
      check_convolutions(mesh, is_training, /*places_norm=*/true);
      check_convolutions(mesh, is_training, /*places_norm=*/false);
    }
  }
  SUBCASE("a transposed convolution is sharded by groups, though a rank may get none") {
    auto [model, reference] = twins(
        [] { return stock::ConvTranspose1d(stock::ConvTranspose1dOptions(4, 6, 2).groups(2)); });
    parallelize_module(*model, mesh, {{"", ColwiseParallel()}});
    CHECK(check_against(model, reference, torch::randn({2, 4, 3})).forward.empty());
    CHECK(local_part(model->weight).size(0) == (world.rank() < 2 ? 2 : 0));
  }
}

TEST_SUITE("stock layers, on any device") {
  TEST_CASE_RANKS("stock layers get Megatron's collectives", 2, 3) {
    const auto mesh = line_mesh(world);
    SUBCASE("an encoder layer takes two all-reduces each way") {
      auto [model, reference] = twins(encoder_layer);
      parallelize_module(*model, mesh, encoder_layer_plan());
      const auto traffic = check_against(model, reference, torch::randn({5, 2, 16}));
      CHECK(traffic.forward == "all_reduce all_reduce");
      CHECK(traffic.backward == "all_reduce all_reduce");
    }
    SUBCASE("it does so with dropout, under autocast") {
      auto model = stock::TransformerEncoderLayer(stock::TransformerEncoderLayerOptions(16, 4));
      parallelize_module(*model, mesh, encoder_layer_plan());
      const CollectiveRecorder recorder;
      const auto output = [&] {
        const Autocast narrow(world.device(), at::kBFloat16);
        return model(torch::randn({5, 2, 16}).to(world.device()).requires_grad_());
      }();
      output.sum().backward();
      CHECK(kinds_in(recorder) == "all_reduce all_reduce all_reduce all_reduce");
    }
    SUBCASE("attention with projections of their own, and biases for keys and values") {
      auto [model, reference] = twins([] { return Stock<CrossAttention>(); });
      parallelize_module(*model, mesh,
                         {{"attention", ColwiseParallel()}, {"attention", RowwiseParallel()}});
      CHECK(check_against(model, reference, torch::randn({4, 2, 8})).forward == "all_reduce");
    }
    SUBCASE("bags are sharded by vocabulary or by feature") {
      for (const bool is_row : {true, false}) {
        auto [model, reference] = twins([] { return stock::EmbeddingBag(11, 6); });
        parallelize_module(
            *model, mesh,
            {is_row ? PlanEntry("", RowwiseParallel()) : PlanEntry("", ColwiseParallel())});
        const auto traffic = check_against(model, reference, torch::randint(11, {4, 3}));
        CHECK(traffic.forward + traffic.backward == (is_row ? "all_reduce" : ""));
      }
    }
    SUBCASE("parameters that are sharded by name share a boundary") {
      auto [model, reference] = twins([] { return Stock<BareWeights>(); });
      parallelize_module(
          *model, mesh,
          {{"", ShardParameter("[gu]*", Shard(1))}, {"", ShardParameter("down", Shard(0))}});
      const auto traffic = check_against(model, reference, torch::randn({2, 3, 4}) / 4);
      CHECK(traffic.forward == "all_reduce");
      CHECK(traffic.backward == "all_reduce");
    }
    SUBCASE("a style that does not fit is named") {
      Stock<Convolutions> model;
      const auto check_refused = [&](const PlanEntry& entry,
                                     const std::vector<std::string>& parts) {
        assert_throws([&] { parallelize_module(*model, mesh, {entry}); }, parts);
      };
      check_refused({"first", ShardParameter("wieght", Shard(0))}, {"wieght", "\"weight\""});
      check_refused({"grouped", RowwiseParallel()}, {"grouped convolution", "ColwiseParallel"});
      check_refused({"norm", ColwiseParallel().use_local_output()}, {"PrepareModuleOutput"});
    }
  }

  TEST_CASE_RANKS("a stock encoder layer takes a batch that is its second dim, under FSDP", 4) {
    const auto mesh = plane_mesh(world);
    auto [model, reference] = twins(encoder_layer);
    parallelize_module(*model, mesh["tp"], encoder_layer_plan());
    fully_shard(*model, mesh["dp"]);
    const auto input = torch::randn({5, 4, 16});
    const auto rows = shard_batch(input, mesh["dp"], 1);
    CHECK(local_part(rows).sizes() == at::IntArrayRef{5, 2, 16});
    const CollectiveRecorder recorder;
    backward_from(model(rows));
    // The input needs no gradient.
    CHECK(recorder.count(Collective::AllReduce, "tp") == 3);
    backward_from(reference(input));
    assert_grads_close(*model, *reference, {1e-5, 1e-5});
  }
}

}  // namespace tessera::testing
