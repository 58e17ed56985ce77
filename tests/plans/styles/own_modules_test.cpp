#include "plans/networks.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

/// Every expert sees every row, and their results are added.
struct ExpertsImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& rows) { return at::matmul(rows, weight).tanh().sum(0); }

  at::Tensor weight = register_parameter("weight", torch::randn({5, 4, 3}));
};
TESSERA_MODULE(Experts);

class ExpertParallel final : public ParallelStyle {
 public:
  std::string describe() const override { return "ExpertParallel()"; }

  void apply(ModulePlan& plan) const override {
    const auto* experts = plan.module.as<ExpertsImpl>();
    if (experts == nullptr) {
      plan.reject("it has no experts");
    }
    plan.parameters.emplace_back(experts->weight, Shard(0));
    const ForwardHook replicate = [mesh = plan.mesh](Tensors& values) {
      values[0] = pin_layout(values[0], mesh, Replicate());
    };
    plan.input_hooks.push_back(replicate);
    plan.output_hooks.push_back(replicate);
  }
};

struct ManyArguments : torch::nn::Module {
  std::tuple<at::Tensor, int, at::Tensor> forward(const at::Tensor& input, int factor,
                                                  const std::optional<at::Tensor>& offset) {
    return {input * factor, factor, offset.value_or(input)};
  }
};

struct TiedTable : torch::nn::Module {
  at::Tensor forward(const at::Tensor& tokens) { return head(table(tokens).tanh()); }

  nn::Embedding table = register_module("table", nn::Embedding(7, 4));
  nn::Linear head = register_module("head", nn::tied_linear(table->weight));
};

}  // namespace

TEST_SUITE("own modules, on any device") {
  TEST_CASE_RANKS("stock holders give the same numbers and report the hooks that they skip", 2, 3) {
    auto [model, reference] =
        twins([] { return torch::nn::ModuleHolder<TwoLayers<torch::nn::Linear>>(4, 5, 4); });
    // Built before the plan, and still valid after it.
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    parallelize_module(*model, line_mesh(world), column_then_row());
    check_against(model, reference, torch::randn({2, 3, 4}));
    CHECK(skipped_hooks(*model) == std::vector<std::string>{"up", "down"});
    optimizer.step();
    torch::optim::SGD(reference->parameters(), 0.1).step();
    assert_params_equal(*model, *reference, {});
  }

  TEST_CASE_RANKS("wildcards reach the layers of a stock transformer", 2) {
    auto [model, reference] = twins([] {
      const auto layer = torch::nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(11);
      return torch::nn::TransformerEncoder(torch::nn::TransformerEncoderOptions(layer, 2));
    });
    model->eval();
    reference->eval();
    parallelize_module(*model, line_mesh(world),
                       {{"layers.*.linear1", ColwiseParallel()},
                        {"layers.*.linear2", RowwiseParallel()},
                        {"layers.*.self_attn.out_proj", RowwiseParallel()},
                        {"layers.*.norm?", SequenceParallel().sequence_dim(0)}});
    CHECK(local_part(model->named_parameters()["layers.1.linear1.weight"]).size(0) ==
          6 - world.rank());
    check_against(model, reference, torch::randn({3, 2, 8}));
  }

  TEST_CASE_RANKS("a style of the user's own shards experts with one all-reduce each way", 2, 3) {
    auto [model, reference] = twins([] { return Experts(); });
    parallelize_module(*model, line_mesh(world), {{"", ExpertParallel()}});
    const auto traffic = check_against(model, reference, torch::randn({6, 4}));
    CHECK(traffic.forward == "all_reduce");
    CHECK(traffic.backward == "all_reduce");
    Mlp other(2, 2, 2);
    assert_throws([&] { parallelize_module(*other, line_mesh(world), {{"up", ExpertParallel()}}); },
                  {"ExpertParallel() does not fit \"up\"", "it has no experts"});
  }

  TEST_CASE_RANKS("tied layers keep one weight and must agree on its cut", 2) {
    const auto mesh = line_mesh(world);
    auto [model, reference] = twins([] { return Hooked<TiedTable>(); });
    assert_throws([&] { column_parallel(*model, {"table", "head"}, mesh, {.unit = 2}); },
                  {"table.weight"});
    assert_throws(
        [&] {
          parallelize_module(*model, mesh,
                             {{"table", ColwiseParallel()}, {"head", ColwiseParallel()}});
        },
        {"table.weight has a style already"});
    column_parallel(*model, {"table", "head"}, mesh);
    check_against(model, reference, torch::randint(7, {2, 5}));
    CHECK(model->head->weight.is_same(model->table->weight));
  }

  TEST_CASE_RANKS("a layer that is given one input again sees its new values and graph", 2) {
    auto [model, reference] = twins([] { return nn::Linear(4, 6); });
    column_parallel(*model, {""}, line_mesh(world));
    reference->to(world.device());
    const auto input = torch::randn({3, 4}, world.device()).requires_grad_();
    const auto copy = input.detach().clone().requires_grad_();
    for (int step = 0; step < 3; ++step) {
      backward_from(model(input));
      backward_from(reference(copy));
      assert_close(input.grad(), copy.grad());
      assert_grads_close(*model, *reference);
      if (step == 1) {
        input.detach().add_(1);
        copy.detach().add_(1);
      }
    }
    // These writes bypass the version counter.
    model(input);
    input.set_data(torch::ones_like(input));
    assert_close(model(input), reference(torch::ones_like(input)));
    torch::from_blob(input.data_ptr(), {1}, input.options()).fill_(5);
    assert_close(model(input), reference(input));
  }

  TEST_CASE_RANKS("a layer sees what was written to its input since another layer took it", 2) {
    const nn::Linear first(4, 6);
    auto [second, reference] = twins([] { return nn::Linear(4, 6); });
    for (const auto& layer : {first, second}) {
      column_parallel(*layer.ptr(), {""}, line_mesh(world));
    }
    reference->to(world.device());
    const auto input = torch::randn({3, 4}, world.device()).requires_grad_();
    backward_from(first(input));
    torch::optim::SGD(Tensors{input}, 0.1).step();
    assert_close(second(input), reference(input));
    input.set_data(torch::zeros_like(input));
    assert_close(first(input), full_tensor(first->bias).expand({3, 6}));
  }

  TEST_CASE_RANKS("a layer may train on an input that another took in inference mode", 2) {
    const auto mesh = line_mesh(world);
    const nn::Linear teacher(4, 6);
    auto [student, reference] = twins([] { return nn::Linear(4, 6); });
    for (const auto& layer : {teacher, student}) {
      column_parallel(*layer.ptr(), {""}, mesh);
    }
    const auto input = shard_batch(counting({3, 4}), mesh);
    {
      const c10::InferenceMode inference;
      teacher(input);
    }
    backward_from(student(input));
    backward_from(reference(counting({3, 4})));
    assert_grads_close(*student, *reference);
  }

  TEST_CASE("hooks run in order and may replace arguments and results") {
    nn::Linear layer(2, 2);
    const auto input = torch::ones({1, 2});
    const auto expected = layer(input * 2) + 1;
    register_forward_pre_hook(*layer, [](Tensors& inputs) { inputs[0] = inputs[0] * 2; });
    register_forward_hook(*layer, [](Tensors& outputs) { outputs[0] = outputs[0] + 1; });
    assert_close(layer(input), expected, kExact);

    Hooked<ManyArguments> module;
    std::string order;
    register_forward_hook(*module, [&](Tensors& outputs) {
      order += " after";
      CHECK_FALSE(outputs.at(1).defined());
      outputs.at(0) = -outputs.at(0);
    });
    register_forward_wrapper(*module, [&](const ForwardCall& call, Tensors inputs) {
      order += " around";
      return call.run(std::move(inputs));
    });
    register_forward_pre_hook(*module, [&](Tensors& inputs) {
      order += "before";
      inputs.at(2) = inputs.at(0) + 6;
    });
    const auto [scaled, factor, offset] = module(input, 3, std::optional<at::Tensor>());
    CHECK(order == "before around after");
    CHECK(factor == 3);
    assert_close(scaled, input * -3, kExact);
    assert_close(offset, input + 6, kExact);
  }
}

}  // namespace tessera::testing
