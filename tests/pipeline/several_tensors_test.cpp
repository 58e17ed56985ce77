#include "pipeline/layers.h"

namespace tessera::testing {
namespace {

/// What a model's ordinary forward pass gives.
struct PlainPass {
  Tensors outputs;
  at::Tensor added_loss = at::zeros({});
};

struct UNet : torch::nn::Module {
  torch::nn::Conv1d conv(const std::string& name, int64_t in, int64_t out) {
    return register_module(name,
                           torch::nn::Conv1d(torch::nn::Conv1dOptions(in, out, 3).padding(1)));
  }
  static at::Tensor halve(const at::Tensor& x) { return x.unflatten(2, {-1, 2}).mean(3); }
  static at::Tensor join(const at::Tensor& x, const at::Tensor& skip) {
    return at::cat({at::stack({x, x}, 3).flatten(2), skip}, 1);
  }

  PlainPass plain(const Batch& batch) {
    const auto fine = down0(batch.at("inputs")).tanh();
    const auto coarse = down1(halve(fine)).tanh();
    const auto bottom = middle(halve(coarse)).tanh();
    return {{up0(join(up1(join(bottom, coarse)).tanh(), fine))}};
  }

  Chain chain() {
    const auto down = [](torch::nn::Conv1d& layer) {
      return [&layer](Activations& activations) {
        auto& tensors = activations.tensors;
        tensors.push_back(layer(tensors[0]).tanh());
        tensors[0] = halve(tensors.back());
      };
    };
    const auto up = [](torch::nn::Conv1d& layer, bool is_last) {
      return [&layer, is_last](Activations& activations) {
        auto& tensors = activations.tensors;
        const auto result = layer(join(tensors[0], tensors.back()));
        tensors[0] = is_last ? result : result.tanh();
        tensors.pop_back();
      };
    };
    return {{{"down0"}, down(down0)},
            {{"down1"}, down(down1)},
            {{"middle"}, [this](const auto& x, const auto&) { return middle(x).tanh(); }},
            {{"up1"}, up(up1, false)},
            {{"up0"}, up(up0, true)}};
  }

  static Batch batch() {
    return {{"inputs", torch::randn({7, 2, 8})}, {"targets", torch::randn({7, 2, 8})}};
  }
  static at::Tensor loss(const Tensors& outputs, const Batch& batch) {
    return squared_error(outputs[0], batch.at("targets")) / 7;
  }

  static constexpr std::array kSplits{"down1", "middle", "up1"};
  torch::nn::Conv1d down0 = conv("down0", 2, 3);
  torch::nn::Conv1d down1 = conv("down1", 3, 4);
  torch::nn::Conv1d middle = conv("middle", 4, 4);
  torch::nn::Conv1d up1 = conv("up1", 8, 3);
  torch::nn::Conv1d up0 = conv("up0", 6, 2);
};

/// Both decoder layers attend to the encoder's output, and both halves use one embedding.
struct Translator : torch::nn::Module {
  static at::Tensor attend(const at::Tensor& hidden, const at::Tensor& memory,
                           const at::Tensor& is_padding) {
    const auto scores = hidden.matmul(memory.transpose(1, 2));
    return hidden + scores.masked_fill(is_padding.unsqueeze(1), -1e9).softmax(2).matmul(memory);
  }

  PlainPass plain(const Batch& batch) {
    const auto memory = encoder(embedding(batch.at("source"))).tanh();
    auto hidden = embedding(batch.at("prefix"));
    hidden = first(attend(hidden, memory, batch.at("padding")));
    hidden = second(attend(hidden, memory, batch.at("padding")));
    return {{head(hidden)}};
  }

  Chain chain() {
    Chain chain;
    chain.push_back({{"encoder", "embedding"}, [this](Activations& activations) {
                       const auto memory = encoder(embedding(activations.field("source"))).tanh();
                       activations.tensors = {memory};
                     }});
    chain.push_back({{"first", "embedding"}, [this](Activations& activations) {
                       const auto memory = activations.tensors[0];
                       const auto hidden = embedding(activations.field("prefix"));
                       activations.tensors = {
                           first(attend(hidden, memory, activations.field("padding"))), memory};
                     }});
    chain.push_back({{"second"}, [this](Activations& activations) {
                       auto& tensors = activations.tensors;
                       tensors = {
                           second(attend(tensors[0], tensors[1], activations.field("padding")))};
                     }});
    chain.push_back({{"head"}, [this](const auto& hidden, const auto&) { return head(hidden); }});
    return chain;
  }

  static Batch batch() {
    return {{"source", torch::randint(9, {7, 5}, at::kLong)},
            {"padding", torch::arange(5) > torch::randint(5, {7, 1}, at::kLong)},
            {"prefix", torch::randint(9, {7, 3}, at::kLong)},
            {"labels", torch::randint(9, {7, 3}, at::kLong)},
            {"weights", at::Tensor()}};
  }
  static at::Tensor loss(const Tensors& outputs, const Batch& batch) {
    return -outputs[0].log_softmax(2).gather(2, batch.at("labels").unsqueeze(2)).sum() / 21;
  }

  static constexpr std::array kSplits{"first", "second", "head"};
  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding(9, 4));
  torch::nn::Linear encoder = register_module("encoder", torch::nn::Linear(4, 4));
  torch::nn::Linear first = register_module("first", torch::nn::Linear(4, 4));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(4, 4));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 9));
};

/// Its early segments add to the loss, and it passes every odd kind of tensor.
struct Oddities : torch::nn::Module {
  PlainPass plain(const Batch& batch) {
    const auto& inputs = batch.at("inputs");
    auto hidden = a(inputs * 2);
    const auto choice = hidden.argmax(1, true);
    const auto half = hidden.tanh().narrow(1, 0, 3);
    const auto penalty = router(hidden).square().sum() / 7;
    hidden = hidden * 0.5;
    const auto mixed = d(c(b(hidden)) + hidden);
    return {{mixed, choice, {}, mixed.gather(1, choice) * half},
            penalty + b(hidden).abs().sum() / 7};
  }

  Chain chain() {
    enum Place : uint8_t { kHidden, kAgain, kChoice, kMissing, kUnused, kView };
    Chain chain;
    chain.push_back({{"a", "router"}, [this](Activations& activations) {
                       const auto hidden = a(activations.tensors[0]);
                       const auto rows = activations.whole_batch_rows();
                       activations.add_loss(router(hidden).square().sum() / rows);
                       const auto unused = hidden.tanh();
                       // The next segment writes to it, and the router has saved the original.
                       const auto copy = hidden.clone();
                       activations.tensors = {copy, copy,   hidden.argmax(1, true),
                                              {},   unused, unused.narrow(1, 0, 3)};
                     }});
    chain.push_back({{"b"}, [this](Activations& activations) {
                       // The write must show in the second place too.
                       auto& hidden = activations.tensors[kHidden];
                       hidden = b(hidden.mul_(0.5));
                       activations.add_loss(hidden.abs().sum() / 7);
                     }});
    chain.push_back({{"c"}, [this](const auto& hidden, const auto&) { return c(hidden); }});
    chain.push_back({{"d"}, [this](Activations& activations) {
                       auto& all = activations.tensors;
                       const auto mixed = d(all[kHidden] + all[kAgain]);
                       all = {mixed, all[kChoice], all[kMissing],
                              mixed.gather(1, all[kChoice]) * all[kView]};
                     }});
    // A wrapper of one tensor loses neither the other tensors nor the loss.
    chain[0].forward = [inner = chain[0].forward](const at::Tensor& x, const at::Tensor& inputs) {
      return inner(x * 2, inputs);
    };
    return chain;
  }

  static Batch batch() {
    return {{"inputs", torch::randn({7, 6})}, {"scale", torch::randn({7, 1}).requires_grad_()}};
  }
  static at::Tensor loss(const Tensors& outputs, const Batch& batch) {
    return (outputs[0] * batch.at("scale")).square().sum() + outputs[3].sum();
  }

  static constexpr std::array kSplits{"b", "c", "d"};
  torch::nn::Linear a = register_module("a", torch::nn::Linear(6, 6));
  torch::nn::Linear router = register_module("router", torch::nn::Linear(6, 2));
  torch::nn::Linear b = register_module("b", torch::nn::Linear(6, 6));
  torch::nn::Linear c = register_module("c", torch::nn::Linear(6, 6));
  torch::nn::Linear d = register_module("d", torch::nn::Linear(6, 6));
};

template <typename Model>
void check_against_one_process(const World& world, const PipelineLayouts& layouts,
                               const PipelineOptions& options) {
  const auto [model, reference] = twins([] { return std::make_shared<Model>(); });
  const auto batch = Model::batch();
  Batch same;
  for (const auto& [name, field] : batch) {
    same[name] = field.defined() ? field.detach().requires_grad_(field.requires_grad()) : field;
  }
  const auto [expected, added_loss] = reference->plain(same);
  const auto loss = (Model::loss(expected, same) + added_loss).to(at::kDouble);
  loss.backward();

  Pipeline pipeline(world, *model, model->chain(), layouts, options);
  assert_close(pipeline.forward_backward(batch, Model::loss), loss);
  assert_stage_gradients(pipeline, *reference);
  for (const auto& [name, field] : batch) {
    CHECK((!field.defined() || difference(field.grad(), same[name].grad(), kSums).empty()));
  }
  assert_close(pipeline.evaluate(batch, Model::loss), loss);
  const auto outputs = pipeline.forward(batch);
  REQUIRE(outputs.size() == expected.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    CHECK(difference(outputs[index], expected[index], kSums) == "");
    CHECK_FALSE((outputs[index].defined() && is_distributed_tensor(outputs[index])));
  }
}

template <typename Model>
void check_in_all_layouts(const World& world) {
  const auto [early, middle, late] = Model::kSplits;
  const std::vector<std::pair<PipelineLayouts, Scheduler>> cases{
      {{PipelineLayout::split_at({early, late}).with_micro_batches(3)}, one_f_one_b},
      {{PipelineLayout::split_at({middle}).with_batch_share(2).with_micro_batches(2),
        PipelineLayout::unsplit()},
       gpipe},
      {{PipelineLayout::split_at({early, middle, late})
            .on_meshes({{.dp_shard = 2}, {.tp = 1}})
            .with_micro_batches(4)},
       v_shaped},
      {{PipelineLayout::split_at({early, late}).with_micro_batches(4)}, zero_bubble},
      {{PipelineLayout::split_at({early, middle, late})
            .on_meshes({{.tp = 1}, {.dp_shard = 2}})
            .with_micro_batches(3)},
       zero_bubble_v}};
  for (size_t index = 0; index < cases.size(); ++index) {
    for (const bool recompute : {false, true}) {
      INFO("layout ", index, ", recompute ", recompute);
      check_against_one_process<Model>(world, cases[index].first, {cases[index].second, recompute});
    }
  }
}

TEST_SUITE("segments of several tensors, on any device and over gloo too") {
  TEST_CASE_RANKS("losses, gradients and outputs of several tensors equal one process", 3) {
    SUBCASE("a U-Net") {
      check_in_all_layouts<UNet>(world);
    }
    SUBCASE("an encoder and a decoder") {
      check_in_all_layouts<Translator>(world);
    }
    SUBCASE("added losses, and tensors that are integer, undefined, unused, repeated or views") {
      check_in_all_layouts<Oddities>(world);
    }
  }
}

TEST_CASE("a chain runs without a pipeline, and says what a call with one tensor would drop") {
  Oddities model;
  const auto batch = Oddities::batch();
  const auto chain = model.chain();
  Activations activations(batch);
  for (const auto& segment : chain) {
    segment.forward(activations);
  }
  const auto [outputs, added_loss] = model.plain(batch);
  assert_close(activations.tensors[3], outputs[3]);
  assert_close(activations.added_loss(), added_loss);

  const auto inputs = batch.at("inputs");
  assert_throws([&] { chain[1].forward(inputs.clone(), inputs); }, {"adds to the loss"});
  assert_throws([&] { activations.field("mask"); }, {"\"mask\"", "inputs [7, 6], scale [7, 1]"});
  assert_throws([&] { activations.add_loss(inputs); }, {"one number", "[7, 6]"});
}

TEST_CASE("explain counts each distinct tensor that a stage sends, once") {
  const auto build = [](const World& dry) -> TrainingStep {
    const auto model = std::make_shared<Oddities>();
    const auto pipeline = std::make_shared<Pipeline>(
        dry, *model, model->chain(), PipelineLayouts{PipelineLayout::split_at({"b"})});
    return {model, [=] {
              const CollectiveRecorder recorder;
              pipeline->forward_backward(Oddities::batch(), Oddities::loss);
              // The second stage has gradients for just the hidden state and the view.
              CHECK(recorder.count(Collective::Send) == (dry.rank() == 0 ? 4 : 2));
            }};
  };
  explain(2, build, 0);
  explain(2, build, 1);
}

TEST_CASE_RANKS("mistakes with several tensors are errors on every rank", 2) {
  auto model = stack_of_layers();
  auto chain = chain_of(model);
  const auto inputs = torch::randn({4, 6});
  const auto forward = [&](const PipelineLayout& layout, const Batch& batch) {
    return Pipeline(world, *model, chain, {layout}).forward(batch);
  };
  const auto halves = PipelineLayout::split_at({"4"}).with_micro_batches(2);
  SUBCASE("fields of unequal rows") {
    assert_throws([&] { forward(halves, {{"inputs", inputs}, {"mask", inputs.t()}}); },
                  {"equally many rows", "inputs [4, 6], mask [6, 4]"});
  }
  SUBCASE("fields that differ by rank") {
    const Batch batch{{"inputs", inputs}, {world.rank() == 0 ? "mask" : "weights", inputs}};
    assert_throws([&] { forward(halves, batch); }, {"whole batch"});
  }
  SUBCASE("an output whose first dim is not the rows") {
    chain.back().forward = [](const auto& hidden, const auto&) { return hidden.t(); };
    assert_throws([&] { forward(halves, {{"inputs", inputs}}); }, {"output 0", "[6, 2]", "2 rows"});
  }
  SUBCASE("a write to a view, two stages after it was made") {
    chain[1].forward = [](Activations& activations) {
      activations.tensors.push_back(activations.tensors[0].narrow(1, 0, 2));
    };
    chain[2].forward = [](Activations&) {};
    const auto stages = PipelineLayout::split_at({"2", "3"}).on_meshes(1, {.dp_shard = 2});
    Pipeline pipeline(world, *model, chain, {stages});
    const auto step = [&] { pipeline.forward({{"inputs", inputs}}); };
    assert_throws(step, {"begins at \"3\"", "tensor 0", "shared memory"});
    const c10::InferenceMode inference;
    assert_throws(step, {"shared memory"});
  }
  SUBCASE("schedules that do not fit") {
    const auto quarters =
        PipelineLayout::split_at({"2", "4", "6"}).on_meshes(2).with_micro_batches(8);
    const auto step = [&](const Scheduler& scheduler) {
      auto own = stack_of_layers();
      Pipeline(world, *own, chain_of(own), {quarters}, {scheduler})
          .forward_backward(inputs, inputs, squared_error);
    };
    assert_throws([&] { step(world.rank() == 0 ? v_shaped : gpipe); }, {"rank 1 places"});
    const auto fickle = [](int64_t meshes, int64_t stages, int64_t parts) {
      return (parts == 8 ? v_shaped : gpipe)(meshes, stages, parts);
    };
    assert_throws([&] { step(fickle); }, {"[0, 1, 0, 1]", "[0, 1, 1, 0]"});
    assert_throws([&] { step(forward_only); }, {"needs a schedule with backward"});
    const auto expected = model->forward(inputs);
    Pipeline pipeline(world, *model, chain, {quarters}, {forward_only});
    assert_close(pipeline.forward({{"inputs", inputs}})[0], expected);
  }
}

}  // namespace
}  // namespace tessera::testing
