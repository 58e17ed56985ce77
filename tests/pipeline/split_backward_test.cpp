#include <ATen/record_function.h>

#include <tessera/pipeline/split_backward.h>

#include "pipeline/layers.h"

namespace tessera::testing {
namespace {

/// How many matrix products `work` runs. Those on meta tensors only check new shapes.
int64_t products_in(const std::function<void()>& work) {
  static int64_t count = 0;
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const std::string_view name = call.name();
    if ((name == "aten::mm" || name == "aten::addmm") && !call.inputs()[0].toTensor().is_meta()) {
      ++count;
    }
    return nullptr;
  };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(note).needsInputs(true));
  work();
  at::removeCallback(handle);
  return std::exchange(count, 0);
}

/// A product that gives both of its gradients, whichever are asked for.
struct FusedProduct : torch::autograd::Function<FusedProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight) {
    context->save_for_backward({input, weight});
    return input.mm(weight);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto saved = context->get_saved_variables();
    return {gradients[0].mm(saved[1].t()), saved[0].t().mm(gradients[0])};
  }
};

/// It uses its weights in each way that a split backward pass treats apart.
struct TangledImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    auto hidden = input + down(up(input * gain).tanh());
    hidden = FusedProduct::apply(hidden, fused.t()).tanh();
    // A weight that is itself a product, for both a custom Function and a plain op.
    const auto derived = factor.mm(factor.t()) * mask;
    hidden = FusedProduct::apply(hidden, derived).tanh() + hidden.mm(derived);
    const auto hooked = frozen(hidden).mm(factor);
    if (hooked.requires_grad()) {
      hooked.register_hook([](const at::Tensor& gradient) { return gradient * 2; });
    }
    hidden = hidden + hooked.mm(factor.t());
    hidden.narrow(1, 0, 6).add_(gain);
    if (!is_distributed_tensor(hidden)) {
      return hidden.mm(captured).tanh();
    }
    // Its backward sums the captured weight's gradient over the ranks.
    const auto weight = full_tensor(captured);
    const Placements by_rows(2, Shard(0));
    return local_map([&](const Tensors& parts) { return Tensors{parts[0].mm(weight).tanh()}; },
                     {hidden}, rows.value(), {by_rows}, {by_rows})[0];
  }

  nn::Linear up = register_module("up", nn::Linear(6, 10));
  nn::Linear down = register_module("down", nn::Linear(10, 6));
  nn::Linear frozen = register_module("frozen", nn::Linear(6, 6));
  at::Tensor gain = register_parameter("gain", torch::randn({6}) / 2);
  at::Tensor fused = register_parameter("fused", torch::randn({6, 6}) / 2);
  at::Tensor factor = register_parameter("factor", torch::randn({6, 2}) / 2);
  at::Tensor captured = register_parameter("captured", torch::randn({6, 6}) / 2);
  at::Tensor mask = register_buffer("mask", torch::ones({6, 6}).tril());
  std::optional<DeviceMesh> rows;
};
TESSERA_MODULE(Tangled);

/// Four such blocks. The last is the first again, and each adds a term of its weights alone.
struct TangledStack : torch::nn::Module {
  TangledStack() {
    for (const char* name : {"a", "b", "c"}) {
      blocks.push_back(register_module(name, Tangled()));
    }
    register_module("d", std::make_shared<torch::nn::Module>());
    add_lora(*blocks[1], {"up"}, {.rank = 2});
    for (const auto& parameter : named_parameters()) {
      const auto& name = parameter.key();
      parameter->requires_grad_(name.find("frozen") == std::string::npos && name != "b.up.weight");
      if (name.ends_with("lora_B.weight")) {
        parameter->detach().fill_(0.1);
      }
    }
  }

  Chain chain() {
    Chain chain;
    const std::vector<std::vector<std::string>> names{{"a"}, {"b"}, {"c"}, {"d", "a"}};
    for (size_t index = 0; index < names.size(); ++index) {
      chain.push_back({names[index], [block = blocks[index % 3]](Activations& activations) {
                         auto& hidden = activations.tensors[0];
                         activations.add_loss(block->gain.square().sum() * hidden.size(0) / 10);
                         hidden = block(hidden);
                       }});
    }
    return chain;
  }

  std::vector<Tangled> blocks;
};

TEST_CASE("the first half of backward leaves the weights' products, and none is done twice") {
  auto [model, reference] = twins([] { return Tangled(); });
  const auto input = torch::randn({5, 6}).requires_grad_();
  const auto same = input.detach().requires_grad_();
  const auto expected = reference(same).square().sum();
  const int64_t products = products_in([&] { expected.backward(); });

  const auto loss = model(input).square().sum();
  std::optional<detail::SplitBackward> split;
  const int64_t first =
      products_in([&] { split.emplace(Tensors{loss}, Tensors(1), Tensors{input}); });
  assert_close(input.grad(), same.grad());
  for (const auto& parameter : model->named_parameters()) {
    CHECK_MESSAGE(parameter->grad().defined() == (parameter.key() == "fused"), parameter.key());
  }
  // Seven plain products give their input's gradient, and two custom Functions give both.
  CHECK(first == 7 + 2 * 2);
  CHECK(first + products_in([&] { split.value().finish(/*retains_graph=*/false); }) == products);
  for (const auto& parameter : reference->named_parameters()) {
    assert_close(model->named_parameters()[parameter.key()].grad(), parameter->grad(), kSums);
  }
}

TEST_CASE("a write to a gradient that waits for the second half of backward is an error") {
  const auto input = torch::randn({2, 2}).requires_grad_();
  const auto weight = torch::randn({2, 2}).requires_grad_();
  const auto seed = torch::ones({2, 2});
  detail::SplitBackward split({input.mm(weight)}, {seed}, {input});
  seed.zero_();
  assert_throws([&] { split.finish(/*retains_graph=*/false); }, {"MmBackward0", "in place"});
}

enum class Repeats : uint8_t { Nothing, Blocks, Stages };

/// Compares two steps with one process. Returns the products and the collectives of the last.
std::pair<int64_t, size_t> check_tangled_steps(const World& world, const PipelineLayout& layout,
                                               const Scheduler& scheduler, Repeats repeats) {
  INFO(scheduler(2, std::ssize(layout.split_points) + 1, 1).timeline());
  const auto [model, reference] = twins([] { return std::make_shared<TangledStack>(); });
  const ParallelMesh mesh(stage_mesh(world, {layout}));
  ParallelPlan plan{{"up", ColwiseParallel()}, {"down", RowwiseParallel()}};
  if (repeats == Repeats::Blocks) {
    plan.emplace_back("", Recompute());
  }
  for (auto& block : model->blocks) {
    block->rows = mesh.batch();
    parallelize_module(*block, mesh.tensor(), plan);
    if (mesh.shards_weights()) {
      fully_shard(*block, mesh.weights());
    }
  }
  Pipeline pipeline(world, *model, model->chain(), {layout},
                    {scheduler, repeats == Repeats::Stages});
  std::pair<int64_t, size_t> work;
  for (const int64_t rows : {3, 11}) {
    const auto inputs = torch::randn({rows, 6});
    const auto mean_error = [&](const at::Tensor& output, const at::Tensor& targets) {
      return squared_error(output, targets) / (6 * rows);
    };
    Activations whole(Batch{{"inputs", inputs}});
    for (const auto& segment : reference->chain()) {
      segment.forward(whole);
    }
    const auto expected = mean_error(whole.tensors[0], inputs) + whole.added_loss();
    expected.backward();
    at::Tensor loss;
    const CollectiveRecorder recorder;
    work.first = products_in([&] { loss = pipeline.forward_backward(inputs, inputs, mean_error); });
    work.second = recorder.collectives().size();
    assert_close(loss, expected.to(at::kDouble));
    assert_stage_gradients(pipeline, *reference);
  }
  return work;
}

TEST_SUITE("split backward passes, on any device") {
  TEST_CASE_RANKS("zero-bubble schedules equal one process, with the products of 1F1B", 4) {
    for (const ParallelDims& dims : {ParallelDims{.dp_shard = 2}, ParallelDims{.tp = 2}}) {
      const auto halves = PipelineLayout::split_at({"c"}).on_meshes(2, dims).with_micro_batches(5);
      const auto quarters =
          PipelineLayout::split_at({"b", "c", "d"}).on_meshes(2, dims).with_micro_batches(5);
      for (const auto repeats : {Repeats::Nothing, Repeats::Blocks, Repeats::Stages}) {
        INFO("tp ", dims.tp, ", repeats ", static_cast<int>(repeats));
        const auto usual = check_tangled_steps(world, halves, one_f_one_b, repeats);
        const auto split = check_tangled_steps(world, halves, zero_bubble, repeats);
        CHECK(split.first == usual.first);
        CHECK((dims.tp == 1 || split.second == usual.second));
        check_tangled_steps(world, quarters, zero_bubble_v, repeats);
      }
    }
  }
}

}  // namespace
}  // namespace tessera::testing
