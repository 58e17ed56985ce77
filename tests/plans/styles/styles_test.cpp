#include "plans/networks.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

struct NormedBlock : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) { return input + mlp(norm(input)); }

  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector<int64_t>{4}));
  Mlp mlp = register_module("mlp", Mlp(4, 6, 4));
};

struct Gated : torch::nn::Module {
  explicit Gated(bool is_fused) : is_fused(is_fused) {
    if (is_fused) {
      gate = register_module("gate", nn::Linear(4, 8));
    } else {
      gate = register_module("gate", nn::Linear(4, 4));
      up = register_module("up", nn::Linear(4, 4));
    }
  }

  at::Tensor forward(const at::Tensor& input) {
    const auto halves = is_fused ? gate(input).chunk(2, -1) : Tensors{gate(input), up(input)};
    return down(at::silu(halves[0]) * halves[1]);
  }

  bool is_fused;
  nn::Linear gate{nullptr};
  nn::Linear up{nullptr};
  nn::Linear down = register_module("down", nn::Linear(4, 3));
};

struct Rectifier : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) const {
    return saves_result ? input.relu_().square() : input.clamp_min_(0) + 1;
  }

  bool saves_result = true;
};

/// Reads a tensor again after a child has written to it, or to a view of it.
struct Rereading : torch::nn::Module {
  explicit Rereading(bool passes_view) : passes_view(passes_view) {}

  at::Tensor forward(const at::Tensor& input) {
    const auto hidden = up(input).clone();
    const auto argument = passes_view ? hidden.narrow(0, 1, 2) : hidden;
    const auto result = rectifier(argument);
    if (!rectifier->saves_result) {
      hidden.mul_(3);
    }
    return hidden * (result + argument).sum(0);
  }

  bool passes_view;
  nn::Linear up = register_module("up", nn::Linear(4, 6));
  Hooked<Rectifier> rectifier = register_module("rectifier", Hooked<Rectifier>());
};

/// An MLP with a layer norm over each `group` of its twelve hidden features.
Mlp mlp_with_norm(int64_t group) {
  Mlp mlp(4, 12, 4);
  const nn::LayerNorm norm(std::vector<int64_t>{group});
  mlp->register_module("norm", norm.ptr());
  mlp->between = [norm, group](const at::Tensor& hidden) {
    return norm(hidden.unflatten(-1, {-1, group})).flatten(-2);
  };
  return mlp;
}

}  // namespace

TEST_SUITE("styles, on any device") {
  TEST_CASE_RANKS("sequence parallelism takes any length and sums the norm's gradients once", 2,
                  3) {
    for (const bool recomputes : {false, true}) {
      for (const int64_t length : {5, 2}) {
        INFO("length ", length, ", gathering again: ", recomputes);
        auto [model, reference] = twins([] { return Hooked<NormedBlock>(); });
        parallelize_module(
            *model, line_mesh(world),
            {{"", PrepareModuleInput({Replicate()}, {Shard(1)})},
             {"norm", SequenceParallel()},
             {"mlp", PrepareModuleInput({Shard(1)}, {Replicate()}).recompute_gather(recomputes)},
             {"mlp.up", ColwiseParallel()},
             {"mlp.down", RowwiseParallel().output_layouts(Shard(1))},
             {"", PrepareModuleOutput({Shard(1)}, {Replicate()})}});
        const auto traffic = check_against(model, reference, torch::randn({2, length, 4}));
        CHECK(traffic.forward == "all_gather reduce_scatter all_gather");
        CHECK(traffic.backward == "all_gather reduce_scatter all_gather all_reduce");
      }
    }
  }

  TEST_CASE_RANKS("gate and up layers share one boundary whether fused or apart", 2) {
    const auto mesh = line_mesh(world);
    const auto input = torch::randn({3, 4});
    auto [apart, apart_reference] = twins([] { return Hooked<Gated>(false); });
    parallelize_module(
        *apart, mesh,
        {{"gate", ColwiseParallel()}, {"up", ColwiseParallel()}, {"down", RowwiseParallel()}});
    CHECK(check_against(apart, apart_reference, input).backward == "all_reduce");
    for (const int64_t blocks : {1, 2}) {
      auto [fused, reference] = twins([] { return Hooked<Gated>(true); });
      parallelize_module(*fused, mesh,
                         {{"gate", ColwiseParallel().shard_options({.blocks = blocks})},
                          {"down", RowwiseParallel()}});
      const auto traffic = check_against(fused, reference, input);
      CHECK((blocks == 1 || traffic.forward + " " + traffic.backward == "all_reduce all_reduce"));
      assert_close(full_state_dict(*fused).at("gate.weight"), reference->gate->weight, kExact);
    }
  }

  TEST_CASE_RANKS("a norm that the plan leaves out sees whole heads or the whole width", 2, 3) {
    for (const int64_t group : {3, 4, 12}) {
      INFO("features in a norm: ", group);
      auto [model, reference] = twins([&] { return mlp_with_norm(group); });
      parallelize_module(*model, line_mesh(world), column_then_row());
      check_against(model, reference, torch::randn({2, 3, 4}));
      assert_close(local_part(model->named_parameters()["norm.weight"].grad()),
                   reference->named_parameters()["norm.weight"].grad(), {1e-5, 1e-5});
    }
    auto [model, reference] = twins([] { return Mlp(4, 7, 4); });
    model->between = reference->between = [](const auto& hidden) { return hidden.softmax(-1); };
    parallelize_module(*model, line_mesh(world), column_then_row());
    check_against(model, reference, torch::randn({3, 4}));
  }

  TEST_CASE_RANKS("a write to an argument that a style has moved reaches the caller", 2) {
    for (const auto& placement : Placements{Shard(0), Shard(1), Replicate()}) {
      for (const bool passes_view : {false, true}) {
        INFO(to_string(placement), ", a view: ", passes_view);
        auto [model, reference] = twins([&] { return Hooked<Rereading>(passes_view); });
        parallelize_module(*model, line_mesh(world),
                           {{"up", ColwiseParallel()},
                            {"rectifier", PrepareModuleInput({Shard(1)}, {placement})}});
        const auto input = torch::randn({4, 4});
        for (const bool saves_result : {false, true}) {
          model->rectifier->saves_result = reference->rectifier->saves_result = saves_result;
          check_against(model, reference, input);
        }
        const c10::InferenceMode inference;
        assert_close(model(input.to(world.device())), reference(input));
        const auto plain = input.to(world.device()).clone();
        model->rectifier(plain);
        assert_close(plain, input.relu(), kExact);
      }
    }
  }

  TEST_CASE_RANKS("styles hand over plain parts on request", 2) {
    const auto mesh = line_mesh(world);
    auto [model, reference] = twins([] { return Mlp(4, 6, 4); });
    model->between = [inner = model->between](const at::Tensor& hidden) {
      CHECK_FALSE(is_distributed_tensor(hidden));
      CHECK(hidden.size(-1) == 3);
      return inner(hidden);
    };
    parallelize_module(*model, mesh,
                       {{"up", ColwiseParallel().use_local_output()},
                        {"down", RowwiseParallel().use_local_input().use_local_output()}});
    check_against(model, reference, torch::randn({3, 4}));

    auto [norm, whole] = twins([] { return nn::LayerNorm(std::vector<int64_t>{4}); });
    parallelize_module(
        *norm, mesh,
        {{"", SequenceParallel().sequence_dim(0).use_local_input().use_local_output()}});
    const auto rows = torch::randn({6, 4});
    const auto part = norm(rows.chunk(2)[world.rank()].to(world.device()));
    assert_close(part, whole(rows).chunk(2)[world.rank()]);
    part.square().sum().backward();
    whole(rows).square().sum().backward();
    assert_grads_close(*norm, *whole, {1e-5, 1e-5});

    nn::Linear layer(4, 6);
    const auto expected = layer(rows);
    parallelize_module(
        *layer, mesh,
        {{"", ColwiseParallel().input_layouts(Shard(0)).use_local_input().output_layouts(
                  Replicate())}});
    assert_close(local_part(layer(rows.chunk(2)[world.rank()].to(world.device()))), expected);
  }

  TEST_CASE_RANKS("a plain part is refused where it would pass for replicated", 4) {
    const auto mesh = plane_mesh(world);
    nn::Linear layer(4, 6);
    parallelize_module(*layer, mesh["tp"], {{"", ColwiseParallel().use_local_output()}});
    const auto batch = shard_batch(torch::randn({4, 4}), mesh["dp"]);
    assert_throws([&] { layer(batch); }, {"use_local_output", "dp: Shard(0)"});
  }

  TEST_CASE_RANKS("a plain input that differs by rank does not get past a boundary", 2) {
    for (const bool tracks : {false, true}) {
      nn::Linear layer(4, 6);
      column_parallel(*layer, {""}, line_mesh(world));
      const auto input = torch::full({3, 4}, world.rank(), at::kFloat).requires_grad_(tracks);
      assert_throws([&] { layer(input); }, {"rank 1", "shard_batch"});
    }
    nn::LayerNorm norm(std::vector<int64_t>{4});
    parallelize_module(*norm, line_mesh(world), {{"", SequenceParallel()}});
    assert_throws([&] { norm(torch::full({1, 3, 4}, world.rank(), at::kFloat)); }, {"shard_batch"});
  }

  TEST_CASE_RANKS("a faulty plan is named and changes nothing", 2) {
    const auto mesh = line_mesh(world);
    Hooked<NormedBlock> model;
    const auto check_refused = [&](const PlanEntry& entry, const std::vector<std::string>& parts) {
      assert_throws(
          [&] { parallelize_module(*model, mesh, {{"mlp.up", ColwiseParallel()}, entry}); }, parts);
      CHECK(std::ranges::none_of(model->parameters(), is_distributed_tensor));
      CHECK(skipped_hooks(*model).empty());
    };
    check_refused({"mlp.dawn", RowwiseParallel()}, {"\"mlp.dawn\" matches no", "\"mlp.down\""});
    check_refused({"mlp.u?", RowwiseParallel()}, {"mlp.up.weight has a style already", "Colwise"});
    check_refused({"mlp.up", ColwiseParallel()}, {"mlp.up.weight has a style already"});
    check_refused({"mlp", SequenceParallel()}, {"mlp.up.weight has a style already"});
    check_refused({"norm", ColwiseParallel()}, {"does not fit \"norm\"", "LayerNorm"});
    check_refused({"mlp.down", RowwiseParallel().shard_options({.unit = 4})},
                  {"mlp.down.weight", "does not divide"});
    check_refused({"mlp", PrepareModuleInput({Shard(1)}, {})}, {"equally long"});
    check_refused(world.rank() == 0 ? PlanEntry("mlp.down", RowwiseParallel())
                                    : PlanEntry("mlp.down", ColwiseParallel()),
                  {"the plan", "rank 1", "differ"});
    check_refused({world.rank() == 0 ? "mlp.down" : "nothing", RowwiseParallel()},
                  {"rank 1", "differ"});
    assert_throws([&] { parallelize_module(*model, plane_mesh(world), {}); }, {"one axis"});

    parallelize_module(*model, mesh, {{"mlp.up", ColwiseParallel()}});
    assert_throws([&] { parallelize_module(*model, mesh, {{"mlp.up", RowwiseParallel()}}); },
                  {"mlp.up.weight", "already"});
    replicate(*model->norm, mesh);
    assert_throws([&] { parallelize_module(*model, mesh, {{"norm", SequenceParallel()}}); },
                  {"must come last"});
  }
}

}  // namespace tessera::testing
