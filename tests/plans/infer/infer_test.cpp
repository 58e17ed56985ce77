#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/memory_meter.h>

#include "plans/networks.h"
#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

namespace layers = torch::nn;

template <typename Impl>
using Held = layers::ModuleHolder<Impl>;

layers::Linear add_linear(layers::Module& parent, const char* name, int64_t inputs,
                          int64_t outputs) {
  return parent.register_module(name, layers::Linear(inputs, outputs));
}

struct VisionBlock : layers::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto parts = a(norm(input)).unflatten(-1, {3, 6, 4}).permute({2, 0, 3, 1, 4}).unbind();
    const auto weights = (parts[0].matmul(parts[1].mT()) / 2).softmax(-1);
    const auto hidden = input + b(weights.matmul(parts[2]).transpose(1, 2).flatten(2));
    return hidden + d(at::gelu(c(hidden)));
  }

  layers::LayerNorm norm = register_module("norm", layers::LayerNorm(std::vector<int64_t>{24}));
  layers::Linear a = add_linear(*this, "a", 24, 72);
  layers::Linear b = add_linear(*this, "b", 24, 24);
  layers::Linear c = add_linear(*this, "c", 24, 96);
  layers::Linear d = add_linear(*this, "d", 96, 24);
};

struct VisionTransformer : layers::Module {
  at::Tensor forward(const at::Tensor& images) {
    const auto rows = patches(images).flatten(2).transpose(1, 2);
    const auto hidden = at::cat({token.expand({images.size(0), 1, 24}), rows}, 1);
    return head(blocks->forward(hidden).select(1, 0));
  }

  layers::Conv2d patches =
      register_module("patches", layers::Conv2d(layers::Conv2dOptions(3, 24, 2).stride(2)));
  at::Tensor token = register_parameter("token", torch::randn({1, 1, 24}));
  layers::Sequential blocks =
      register_module("blocks", layers::Sequential(VisionBlock(), VisionBlock()));
  layers::Linear head = add_linear(*this, "head", 24, 2);
};

struct ResidualBlock : layers::Module {
  at::Tensor forward(const at::Tensor& input) {
    return (input + bn2(conv2(bn1(conv1(input)).relu_()))).relu_();
  }

  layers::Conv2dOptions same = layers::Conv2dOptions(8, 8, 3).padding(1).bias(false);
  layers::Conv2d conv1 = register_module("conv1", layers::Conv2d(same));
  layers::BatchNorm2d bn1 = register_module("bn1", layers::BatchNorm2d(8));
  layers::Conv2d conv2 = register_module("conv2", layers::Conv2d(same));
  layers::BatchNorm2d bn2 = register_module("bn2", layers::BatchNorm2d(8));
};

struct Recommender : layers::Module {
  at::Tensor forward(const at::Tensor& ids) {
    const auto joined = at::cat({users(ids.select(1, 0)), items(ids.slice(1, 1).contiguous())}, 1);
    return score(narrow(wide(joined).relu()).relu()) + small_out(small_in(joined).tanh());
  }

  layers::Embedding users = register_module("users", layers::Embedding(3000, 8));
  layers::EmbeddingBag items = register_module("items", layers::EmbeddingBag(2000, 8));
  layers::Linear wide = add_linear(*this, "wide", 16, 64);
  layers::Linear narrow = add_linear(*this, "narrow", 64, 8);
  layers::Linear score = add_linear(*this, "score", 8, 1);
  layers::Linear small_in = add_linear(*this, "small_in", 16, 3);
  layers::Linear small_out = add_linear(*this, "small_out", 3, 1);
};

struct Tagger : layers::Module {
  at::Tensor forward(const at::Tensor& tokens) { return tags(std::get<0>(lstm(words(tokens)))); }

  layers::Embedding words = register_module("words", layers::Embedding(50, 8));
  layers::LSTM lstm = register_module("lstm", layers::LSTM(8, 8));
  layers::Linear tags = add_linear(*this, "tags", 8, 30);
};

/// It makes a mask that is too large for a dry run to compute, and keeps it.
struct KeepsMask : layers::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto hidden = mlp(input);
    mask = mask.defined() ? mask : hidden.new_ones({200, 200}).tril();
    return mask.matmul(hidden) / 100;
  }

  Mlp mlp = register_module("mlp", Mlp(4, 8, 4));
  at::Tensor mask;
};

/// The entries of a plan's source, with no spaces around them.
std::vector<std::string> lines_of(const InferredPlan& plan) {
  std::vector<std::string> lines;
  std::istringstream source(plan.source);
  for (std::string line; std::getline(source, line);) {
    if (line.starts_with("    ")) {
      lines.push_back(line.substr(4, line.size() - 5));
    }
  }
  return lines;
}

void check_lines(const InferredPlan& plan, const std::vector<std::string>& expected) {
  CHECK_MESSAGE(lines_of(plan) == expected, plan.source);
}

/// Also checks that a step under the plan is that of one process, and costs what the plan says.
template <typename Make>
InferredPlan infer_and_compare(const World& world, Make make, const Tensors& inputs) {
  auto [model, reference] = twins(make);
  const auto mesh = line_mesh(world);
  const auto plan = infer_plan(*model, inputs, mesh);
  INFO(plan.source);
  parallelize_module(*model, mesh, plan);
  const auto step = [&](auto& module) {
    at::Tensor output;
    if constexpr (std::is_same_v<decltype(make()), layers::Transformer>) {
      output = module->forward(inputs[0], inputs[1]);
    } else {
      output = module->forward(inputs[0]);
    }
    backward_from(output / 10);
    return output;
  };
  const CollectiveRecorder recorder;
  const auto output = step(model);
  int64_t bytes = 0;
  for (const auto& record : recorder.collectives()) {
    bytes += record.bytes;
  }
  CHECK_MESSAGE(std::ssize(recorder.collectives()) == plan.cost.collectives, recorder.to_string());
  CHECK(bytes == plan.cost.collective_bytes);
  CHECK(recorder.unplanned().empty());
  assert_close(output, step(reference), kReordered);
  assert_grads_close(*model, *reference, kReordered);
  for (const auto& buffer : model->named_buffers()) {
    assert_close(*buffer, reference->named_buffers()[buffer.key()]);
  }
  int64_t held = 0;
  for (const auto& parameter : model->parameters()) {
    held += static_cast<int64_t>(local_part(parameter).nbytes());
  }
  CHECK((world.rank() == 0 ? held == plan.cost.rank_weight_bytes
                           : held <= plan.cost.rank_weight_bytes));
  return plan;
}

}  // namespace

TEST_CASE_RANKS("inferred plans find the pairs of unrelated models", 2, 3) {
  SUBCASE("a vision transformer") {
    check_lines(
        infer_and_compare(world, [] { return Held<VisionTransformer>(); },
                          {torch::randn({2, 3, 4, 4})}),
        {R"({"blocks.*.a", ColwiseParallel().shard_options({.blocks = 3, .unit = 4, .balanced = true})})",
         R"({"blocks.*.b", RowwiseParallel().shard_options({.unit = 4, .balanced = true})})",
         R"({"blocks.*.c", ColwiseParallel()})", R"({"blocks.*.d", RowwiseParallel()})"});
  }
  SUBCASE("a stock transformer") {
    const auto make = [] {
      return layers::Transformer(
          layers::TransformerOptions(16, 4, 2, 2).dim_feedforward(32).dropout(0));
    };
    const auto plan =
        infer_and_compare(world, make, {torch::randn({5, 2, 16}), torch::randn({3, 2, 16})});
    CHECK(plan.size() == 10);
    CHECK(plan.source.find(R"({"decoder.layers.*.multihead_attn", RowwiseParallel()})") !=
          std::string::npos);
  }
  SUBCASE("a residual network") {
    const auto make = [] {
      return layers::Sequential(layers::Conv2d(3, 8, 1), ResidualBlock(), ResidualBlock());
    };
    check_lines(infer_and_compare(world, make, {torch::randn({4, 3, 5, 5})}),
                {R"({"*.conv1", ColwiseParallel()})", R"({"*.bn1", ColwiseParallel()})",
                 R"({"*.conv2", RowwiseParallel()})"});
  }
  SUBCASE("a recommender, whose smallest pair is not worth sharding") {
    const auto plan =
        infer_plan(*Held<Recommender>(), {torch::randint(2000, {6, 4})}, line_mesh(world));
    check_lines(plan, {R"({"users", RowwiseParallel()})", R"({"items", RowwiseParallel()})",
                       R"({"wide", ColwiseParallel()})", R"({"narrow", RowwiseParallel()})"});
    infer_and_compare(world, [] { return Held<Recommender>(); }, {torch::randint(2000, {6, 4})});
  }
  SUBCASE("a large layer with no partner") {
    const auto make = [] {
      return layers::Sequential(layers::Linear(6, 12), layers::LayerNorm(std::vector<int64_t>{12}),
                                layers::Linear(12, 6), layers::LayerNorm(std::vector<int64_t>{6}));
    };
    auto [model, reference] = twins(make);
    const auto input = torch::randn({3, 6});
    const auto plan = infer_plan(*model, {input}, line_mesh(world));
    check_lines(plan, {R"({"0", ColwiseParallel().output_layouts(Replicate())})",
                       R"({"2", RowwiseParallel()})"});
    parallelize_module(*model, line_mesh(world), plan);
    assert_close(model->forward(input), reference->forward(input), kReordered);
  }
  SUBCASE("a recurrent layer, which stays whole") {
    auto [model, reference] = twins([] { return Held<Tagger>(); });
    const auto tokens = torch::randint(50, {5, 2});
    const auto plan = infer_plan(*model, {tokens}, line_mesh(world));
    check_lines(plan, {R"({"words", RowwiseParallel()})", R"({"tags", ColwiseParallel()})"});
    parallelize_module(*model, line_mesh(world), plan);
    check_against(model, reference, tokens);
  }
  SUBCASE("what a module keeps from the dry run is right") {
    infer_and_compare(world, [] { return Held<KeepsMask>(); }, {torch::randn({200, 4})});
  }
}

TEST_CASE("a plan is inferred with no weights, and leaves the module and the generator alone") {
  const auto mesh = line_mesh(detail::dry_run_world(0, 4));
  const detail::MemoryMeter bytes;
  const DeferredInit deferred(mesh);
  Mlp model(4096, 16384, 4096, /*bias=*/false);
  const auto state = at::globalContext().defaultGenerator(at::kCPU).get_state();
  model->between = [](const at::Tensor& hidden) { return at::dropout(hidden, 0.5, true); };
  const auto plan = infer_plan(*model, [&] { model(torch::arange(4096.0).unsqueeze(0)); }, mesh);
  check_lines(plan, {R"({"up", ColwiseParallel()})", R"({"down", RowwiseParallel()})"});
  CHECK(plan.cost.rank_weight_bytes * 4 == plan.cost.weight_bytes);
  CHECK(bytes.now() < 1 << 20);
  CHECK(state.equal(at::globalContext().defaultGenerator(at::kCPU).get_state()));
}

TEST_CASE("a tensor that a module has kept from the dry run cannot be used") {
  const auto mesh = line_mesh(detail::dry_run_world(0, 2));
  layers::Linear layer(8, 8);
  at::Tensor norms;
  at::Tensor mask;
  const auto forward = [&] {
    norms = norms.defined() ? norms : layer->weight.detach().norm(2, 1);
    mask = mask.defined() ? mask : torch::ones({8});
    return layer(torch::ones({2, 8})) * norms * mask;
  };
  infer_plan(*layer, [&] { forward(); }, mesh);
  assert_throws([&] { forward(); }, {"no values", "infer_plan"});
  norms.reset();
  assert_close(forward(), layer(torch::ones({2, 8})) * layer->weight.norm(2, 1));
}

TEST_CASE("infer_plan names what it cannot take") {
  const auto world = detail::dry_run_world(0, 2);
  const auto mesh = line_mesh(world);
  const auto input = torch::randn({2, 4});
  Mlp model(4, 8, 4);
  assert_throws([&] { infer_plan(*model, {input, input}, mesh); }, {"does not take 2 tensors"});
  assert_throws([&] { infer_plan(*model, {input}, plane_mesh(world)); }, {"one axis"});
  assert_throws([&] { infer_plan(*model, {input.t()}, mesh); }, {"4x2"});
  parallelize_module(*model, mesh, infer_plan(*model, {input}, mesh));
  assert_throws([&] { infer_plan(*model, {input}, mesh); }, {"up.weight has been placed already"});
}

}  // namespace tessera::testing
