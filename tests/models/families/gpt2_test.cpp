#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

models::Gpt2Config tiny_gpt2(bool has_position_table) {
  return {.vocab_size = 101,
          .n_embd = 64,
          .n_layer = 2,
          .n_head = 8,
          .n_positions = has_position_table ? 8 : 0,
          .resid_pdrop = 0,
          .embd_pdrop = 0,
          .attn_pdrop = 0,
          .scale_attn_by_inverse_layer_idx = true,
          .rotary_emb_fraction = has_position_table ? 0 : 0.5,
          .initializer_range = 0.05};
}

struct Precision {
  at::ScalarType dtype;
  Tolerance elements;
  /// Of a whole tensor, in norm. It catches what the absolute tolerance would hide.
  double relative_error;
};

/// Sharded parameters lie on one rank each, and the rest on all.
void check_parameter_count(const torch::nn::Module& model, const torch::nn::Module& reference,
                           const DeviceMesh& tp) {
  int64_t sharded = 0;
  int64_t replicated = 0;
  for (const auto& parameter : model.parameters()) {
    const bool is_whole = placements_of(parameter).back() == Placement(Replicate());
    CHECK((tp.size() == 1 || parameter.dim() == 1 || !is_whole));
    (is_whole ? replicated : sharded) += local_part(parameter).numel();
  }
  const auto everywhere = DistributedTensor::from_local(torch::tensor(sharded), tp, {Partial()});
  int64_t total = 0;
  for (const auto& parameter : reference.parameters()) {
    total += parameter.numel();
  }
  CHECK(everywhere.item<int64_t>() + replicated == total);
}

void check_gpt2_step(const DeviceMesh& mesh, const models::Gpt2Config& config,
                     const Precision& precision, const models::PlanOptions& options = {}) {
  auto [model, reference] = twin_models(config);
  models::parallelize(*model, mesh, options);
  if (mesh.size() == mesh.size("tp")) {
    check_parameter_count(*model, *reference, mesh["tp"]);
  }
  const auto device = mesh.world().device();
  reference->to(device);
  const auto text = Text::random(config.vocab_size, 3, 7).to(device);
  const auto upstream = torch::randn({3, 7}).to(device);
  const auto run = [&](models::LanguageModel& network, const Text& batch) {
    const StrictMode strict;
    at::Tensor logits;
    {
      const Autocast autocast(device, precision.dtype);
      logits = network(batch.tokens);
    }
    const auto losses =
        tessera::cross_entropy(logits, batch.targets, {.reduction = at::Reduction::None});
    (losses * upstream).sum().backward();
    return std::pair(logits, losses);
  };
  const auto [logits, losses] = run(model, text.split_over(mesh));
  const auto [expected_logits, expected_losses] = run(reference, text);
  CHECK((logits.scalar_type() == precision.dtype));
  CHECK((mesh.size("tp") == 1 || placements_of(logits).back() == Placement(Shard(2))));
  assert_close(logits, expected_logits, precision.elements);
  assert_close(losses, expected_losses, precision.elements);
  assert_grads_close(*model, *reference,
                     {precision.elements.relative, 5 * precision.elements.absolute});
  const auto ours = model->named_parameters();
  for (const auto& theirs : reference->named_parameters()) {
    INFO(theirs.key());
    const auto error = (full_tensor(ours[theirs.key()].grad()) - theirs->grad()).norm();
    CHECK((error / theirs->grad().norm()).item<double>() < precision.relative_error);
  }
}

constexpr Precision kFullPrecision{at::kFloat, kReordered, 1e-5};

}  // namespace

TEST_SUITE("GPT-2, on any device") {
  TEST_CASE_RANKS("GPT-2 has the logits and losses and gradients of one process", 1, 2, 4, 8) {
    const auto mesh = ParallelDims{.tp = world.size()}.build_mesh(world);
    for (const bool has_position_table : {true, false}) {
      for (const auto& precision : {kFullPrecision, Precision{at::kBFloat16, {8e-3, 2e-2}, 3e-2},
                                    Precision{at::kHalf, {3e-3, 1e-2}, 4e-3}}) {
        INFO("position table: ", has_position_table, ", ", precision.dtype);
        check_gpt2_step(mesh, tiny_gpt2(has_position_table), precision);
      }
    }
  }

  TEST_CASE_RANKS("GPT-2 with three heads equals one process on every mesh and plan", 4) {
    auto config = tiny_gpt2(true);
    config.n_head = 3;
    config.n_embd = 18;
    for (const auto& dims : all_dims(world)) {
      INFO(describe(dims));
      config.tie_word_embeddings = dims.dp_replicate == 1;
      for (const models::PlanOptions& options :
           std::vector<models::PlanOptions>{{.sequence_parallel = false},
                                            {.recompute = models::RecomputeMode::Gather},
                                            {.recompute = models::RecomputeMode::Block}}) {
        INFO("recompute mode ", static_cast<int>(options.recompute));
        check_gpt2_step(dims.build_mesh(world), config, kFullPrecision, options);
      }
    }
  }

  TEST_CASE_RANKS("GPT-2 shards rows between blocks and heads within each third of QKV", 2) {
    const auto config = tiny_gpt2(true);
    auto [model, reference] = twin_models(config);
    models::parallelize(*model, ParallelDims{.tp = 2}.build_mesh(world));
    const char* fused = "transformer.h.0.attn.c_attn.weight";
    assert_close(local_part(model->named_parameters()[fused]).view({3, 32, 64}),
                 reference->named_parameters()[fused].view({3, 2, 32, 64}).select(1, world.rank()),
                 kExact);
    CHECK(local_part(model->named_parameters()["transformer.wpe.weight"]).size(1) == 32);
    at::Tensor between;
    register_forward_hook(*model->layers()[0], [&](Tensors& outputs) { between = outputs[0]; });
    const CollectiveRecorder recorder;
    // Two ranks divide the rows, though not the length.
    backpropagate(*model, Text::random(config.vocab_size, 2, 5));
    CHECK(local_part(between).sizes() == at::IntArrayRef({5, 64}));
    INFO(recorder.to_string());
    CHECK(count_in(recorder, Collective::AllGather, "transformer.h.1") == 4);
    CHECK(count_in(recorder, Collective::ReduceScatter, "transformer.h.1") == 4);
    CHECK(recorder.count(Collective::AllReduce) == 1);
  }

  TEST_CASE("scaling by layer divides the queries by the number of the layer") {
    auto config = tiny_gpt2(true);
    auto scaled = models::gpt2(config);
    config.scale_attn_by_inverse_layer_idx = false;
    auto unscaled = models::gpt2(config);
    const auto state = full_state_dict(*scaled);
    state.at("transformer.h.1.attn.c_attn.weight").narrow(0, 0, config.n_embd).div_(2);
    load_full_state_dict(*unscaled, state);
    const auto tokens = Text::random(config.vocab_size, 2, 5).tokens;
    assert_close(scaled(tokens), unscaled(tokens));
  }

  TEST_CASE("a partial rotation turns the first channels and leaves the rest") {
    const auto heads = counting({1, 3, 1, 8});
    models::Rope rope({.partial_rotary_factor = 0.5}, 8, 3);
    const auto turned = rope(torch::arange(3))(heads);
    const auto angles = counting({1, 3, 1, 1}) * torch::tensor({1.F, 0.01F});
    const auto parts = heads.split_with_sizes({2, 2, 4}, 3);
    assert_close(turned,
                 at::cat({parts[0] * angles.cos() - parts[1] * angles.sin(),
                          parts[1] * angles.cos() + parts[0] * angles.sin(), parts[2]},
                         3),
                 kReordered);
  }
}

}  // namespace tessera::testing
