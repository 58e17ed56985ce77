#include "support/common.h"

namespace tessera::testing {
namespace {

namespace stock = torch::optim;

torch::nn::Sequential grouped_layers() {
  return torch::nn::Sequential(torch::nn::Linear(5, 7), torch::nn::Tanh(), torch::nn::Linear(7, 3));
}

void step_with(auto& optimizer, torch::nn::Sequential& model) {
  optimizer.zero_grad();
  backward_from(model->forward(counting({4, 5}).sin()));
  optimizer.step();
}

template <typename Stock, typename Options>
void check_resumes(const World& world, const Options& options) {
  auto [model, reference] = twins(grouped_layers);
  Stock unbroken(reference->parameters(), options);
  const TemporaryFolder folder(world);
  for (int64_t step = 0; step < 3; ++step) {
    auto resumed = twins(grouped_layers).first;
    Stock optimizer(resumed->parameters(), options);
    if (step == 1) {
      parallelize_module(*resumed, line_mesh(world),
                         {{"0", ColwiseParallel()}, {"2", RowwiseParallel()}});
    } else {
      fully_shard(*resumed, line_mesh(world));
    }
    auto state = with_prefix("optimizer", optim::state_dict(optimizer, *resumed));
    state.merge(state_dict(*resumed));
    Checkpointer checkpoints(world, folder.path);
    checkpoints.load(state);
    step_with(optimizer, resumed);
    step_with(unbroken, reference);
    for (stock::Optimizer* each : {&optimizer, &unbroken}) {
      auto& own = each->param_groups()[0].options();
      own.set_lr(own.get_lr() / 2);
    }
    assert_params_equal(*resumed, *reference, {1e-4, 1e-5});
    checkpoints.save(state, {.step = step + 1});
  }
}

}  // namespace

TEST_CASE_RANKS("groups have rates and decays of their own, and LibTorch's optimizers resume", 2) {
  SUBCASE("groups") {
    auto [model, reference] = twins(grouped_layers);
    fully_shard(*model, line_mesh(world));
    optim::AdamW ours(*model, {.lr = 0.1, .weight_decay = 0.5});
    ours.add_group({.patterns = {"2"}, .lr_scale = 0.25});
    ours.add_group({.patterns = {"0.bias"}, .weight_decay = 0});
    assert_throws([&] { ours.add_group({.patterns = {"gain"}}); },
                  {"\"gain\" matches no parameter"});
    const auto group = [](const Tensors& parameters, double rate, double decay) {
      return stock::OptimizerParamGroup(
          parameters, std::make_unique<stock::AdamWOptions>(
                          stock::AdamWOptions(rate).betas({0.9, 0.95}).weight_decay(decay)));
    };
    const auto all = reference->parameters();
    stock::AdamW theirs(
        {group({all[0]}, 0.1, 0.5), group({all[1]}, 0.1, 0), group({all[2], all[3]}, 0.025, 0.5)});
    for (int step = 0; step < 3; ++step) {
      step_with(ours, model);
      step_with(theirs, reference);
    }
    assert_params_equal(*model, *reference, {1e-4, 1e-5});
  }
  SUBCASE("on another mesh at every step") {
    check_resumes<stock::Adam>(world, stock::AdamOptions(0.1).amsgrad(true));
    check_resumes<stock::AdamW>(world, stock::AdamWOptions(0.1));
    check_resumes<stock::SGD>(world, stock::SGDOptions(0.1).momentum(0.9));
    check_resumes<stock::RMSprop>(world, stock::RMSpropOptions(0.01).momentum(0.5).centered(true));
    check_resumes<stock::Adagrad>(
        world, stock::AdagradOptions(0.1).lr_decay(0.5).initial_accumulator_value(0.3));
  }
}

}  // namespace tessera::testing
