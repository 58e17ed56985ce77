#include <tessera/dtensor/parallel_mesh.h>
#include <tessera/fsdp/fully_shard.h>
#include <tessera/models/exported/language_model.h>
#include <tessera/models/family.h>
#include <tessera/models/plans.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/styles.h>

namespace tessera::models {
namespace {

/// Shards each expert's inner width, as a column and a row layer do an MLP's.
class ExpertWidthParallel final : public ParallelStyle {
 public:
  std::string describe() const override { return "ExpertWidthParallel()"; }
  void apply(ModulePlan& plan) const override {
    const auto stacks = plan.module.named_parameters();
    plan.parameters.emplace_back(stacks["gate_up_proj"], Shard(1, {.blocks = 2}));
    plan.parameters.emplace_back(stacks["down_proj"], Shard(2));
  }
};

/// The experts take some of the mesh's ranks. Among the rest, they are parallelized as the other
/// weights are.
void parallelize_experts(LanguageModelImpl& model, const ParallelMesh& roles,
                         const PlanOptions& options) {
  std::vector<std::shared_ptr<torch::nn::Module>> stacks;
  ParallelPlan by_expert;
  ParallelPlan by_width;
  for (const auto& [name, module] : model.named_modules("", /*include_self=*/false).pairs()) {
    if (module->as<MixtureImpl>() != nullptr) {
      stacks.push_back(module->named_children()["experts"]);
      by_expert.emplace_back(name + ".experts", ExpertParallel());
      by_width.emplace_back(name + ".experts", ExpertWidthParallel());
    }
  }
  if (stacks.empty()) {
    return;
  }
  if (roles.experts().size() > 1) {
    parallelize_module(model, roles.experts(), by_expert);
  }
  if (roles.expert_tensor().size() > 1) {
    parallelize_module(model, roles.expert_tensor(), by_width);
  }
  const auto others = roles.expert_weights();
  for (const auto& stack : stacks) {
    if (others.size(others.axis_names().back()) == 1) {
      replicate(*stack, others);
    } else {
      // There may be fewer experts than ranks, so each expert is sharded by its rows.
      fully_shard(*stack, others,
                  {.reshard_after_forward = options.reshard_after_forward,
                   .shard_dim = [](const at::Tensor& /*stack*/) { return 1; },
                   .offload = options.offload});
    }
  }
}

}  // namespace

void parallelize(LanguageModelImpl& model, const DeviceMesh& mesh, const PlanOptions& options) {
  if (auto* exported = dynamic_cast<detail::ExportedLanguageModel*>(&model)) {
    exported->parallelize(mesh, options);
    return;
  }
  using detail::KnownFamily;
  const auto& config = model.config();
  const ParallelMesh roles(mesh);
  const auto tp = roles.tensor();
  const auto dp = roles.weights();
  if (tp.size() > 1 || options.recompute == RecomputeMode::Gather) {
    parallelize_module(
        model, tp,
        KnownFamily::of(config).plan(KnownFamily::values_of(config), tp.size(), options));
  }
  const auto embedding = model.chain()[0].modules[0];
  if (roles.sequence().size() > 1) {
    parallelize_module(model, roles.sequence(), {{embedding, ContextParallel()}});
  }
  if (options.recompute == RecomputeMode::Block) {
    for (const auto& layer : model.layers()) {
      parallelize_module(*layer, tp, {{"", Recompute()}});
    }
  }
  parallelize_experts(model, roles, options);
  if (!roles.shards_weights() && !options.offload) {
    replicate(model, dp);
    return;
  }
  const FullyShardOptions sharding{.reshard_after_forward = options.reshard_after_forward,
                                   .offload = options.offload};
  // The embedding is a unit apart from the head, or each would be gathered whenever the other is.
  fully_shard(*model.named_modules()[embedding], dp, sharding);
  for (const auto& layer : model.layers()) {
    fully_shard(*layer, dp, sharding);
  }
  fully_shard(model, dp, sharding);
}

}  // namespace tessera::models
