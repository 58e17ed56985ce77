#include <fmt/ranges.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/dtensor/torch_hooks/split_batch.h>
#include <tessera/pipeline/holdings.h>
#include <tessera/pipeline/interpreter.h>
#include <tessera/pipeline/pipeline.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera {

using namespace detail;

namespace {

std::vector<size_t> stage_starts(const Chain& chain, const PipelineLayout& layout) {
  std::vector<std::string> names;
  for (const auto& segment : chain) {
    TESSERA_CHECK(!segment.modules.empty() && segment.forward,
                  "Pipeline: segment {} needs a module's name and a function.", names.size());
    names.push_back(segment.modules[0]);
  }
  std::vector<size_t> starts{0};
  for (const auto& point : layout.split_points) {
    const size_t start = std::ranges::find(names, point) - names.begin();
    TESSERA_CHECK(
        start > starts.back() && start < names.size(),
        "Pipeline: no stage can begin at \"{}\". Name later segments, in their order: {}.", point,
        fmt::join(names, ", "));
    starts.push_back(start);
  }
  starts.push_back(chain.size());
  return starts;
}

void check_ranks_agree(const World& world, const torch::nn::Module& model,
                       const std::vector<DeviceMesh>& meshes, const PipelineLayouts& layouts,
                       const PipelineOptions& options) {
  // The weights that are yet to be drawn follow from the generator.
  const auto drifted = everyone_in(world).dissenters(peek_random_key());
  TESSERA_CHECK(drifted.empty(),
                "Pipeline: the seed or the state of LibTorch's default generator on {} differs "
                "from that on rank 0. {}",
                name_ranks(drifted), kGeneratorAdvice);
  auto hash = static_cast<uint64_t>(options.dtype);
  for (const auto& mesh : meshes) {
    hash = mix(hash, MeshState::of(mesh).hash);
  }
  for (const auto& layout : layouts) {
    hash = mix_bytes(hash, fmt::format("{} {} {}", layout.split_points, layout.batch_share,
                                       layout.micro_batches));
  }
  for (const auto& [name, tensor] : distinct_parameters(model)) {
    hash = mix_all(mix_bytes(hash, name), tensor.sizes());
  }
  const auto different = everyone_in(world).dissenters(hash);
  TESSERA_CHECK(different.empty(),
                "Pipeline: the layouts or the model on {} differ from those on rank 0.",
                name_ranks(different));
}

/// A module that takes statistics of the batch while it trains, or always if it keeps none.
struct BatchNorm {
  std::string name;
  std::shared_ptr<const torch::nn::Module> module;
  bool keeps_statistics;
};

template <typename... Holders>
std::vector<BatchNorm> find_batch_norms(const torch::nn::Module& model) {
  std::vector<BatchNorm> norms;
  for (const auto& [name, module] : model.named_modules("", /*include_self=*/false).pairs()) {
    const auto add = [&](const auto* norm) {
      if (norm != nullptr) {
        norms.push_back({name, module, norm->options.track_running_stats()});
      }
    };
    (add(module->template as<Holders>()), ...);
  }
  return norms;
}

}  // namespace

struct Pipeline::State {
  State(const World& world, const torch::nn::Module& model, Chain chain,
        const PipelineLayouts& layouts, const PipelineOptions& options)
      : mailbox(all_meshes(world, layouts)),
        stages{.chain = std::move(chain), .options = options},
        holdings(model, stages.chain, prepare(model, layouts), mailbox),
        whole_world(world, {{"world", world.size()}}),
        splits_batch(layouts.size() > 1 || layouts[0].micro_batches > 1),
        batch_norms(find_batch_norms<torch::nn::BatchNorm1d, torch::nn::BatchNorm2d,
                                     torch::nn::BatchNorm3d>(model)) {
    stages.module = holdings.stage().get();
    for (const auto& parameter : holdings.stage()->parameters()) {
      stages.reduces_each_pass |= state_of(parameter)->spec->marks.storage != 0;
    }
    if (!is_dry_run(world)) {
      holdings.release_others();
    }
  }

  /// Finds this rank's pipeline, and returns the meshes that run each segment.
  std::vector<std::set<size_t>> prepare(const torch::nn::Module& model,
                                        const PipelineLayouts& layouts) {
    TESSERA_CHECK(!stages.chain.empty(), "Pipeline: the chain has no segment.");
    const ScopedValue<std::string_view> op(Recording::op, "Pipeline");
    check_ranks_agree(mailbox.mesh().world(), model, mailbox.meshes(), layouts, stages.options);
    std::vector<std::set<size_t>> runners(stages.chain.size());
    size_t first_mesh = 0;
    for (const auto& layout : layouts) {
      const auto starts = stage_starts(stages.chain, layout);
      for (size_t stage = 0; stage + 1 < starts.size(); ++stage) {
        for (size_t segment = starts[stage]; segment < starts[stage + 1]; ++segment) {
          runners[segment].insert(first_mesh + stage % layout.meshes.size());
        }
      }
      if (first_mesh <= mailbox.own()) {
        stages.starts = starts;
        stages.first_mesh = first_mesh;
        stages.meshes = std::ssize(layout.meshes);
        stages.micro_batches = layout.micro_batches;
        share = {all_shares, all_shares + layout.batch_share};
      }
      first_mesh += layout.meshes.size();
      all_shares += layout.batch_share;
    }
    check_module(model, mailbox.mesh(), "Pipeline", "");
    adopt_module(model, mailbox.mesh());
    return runners;
  }

  /// The other stages are still in that step, so this ends the job even if the caller catches it.
  void refuse_after_unfinished_step() const {
    try {
      TESSERA_CHECK(!unfinished_step, "Pipeline: no step can follow one that a stage has left: {}",
                    *unfinished_step);
    } catch (const std::exception& error) {
      Job::report(error);
      throw;
    }
  }

  void check_batch(const at::Tensor& inputs, const at::Tensor& targets) const {
    refuse_after_unfinished_step();
    TESSERA_CHECK(
        inputs.dim() > 0 && targets.dim() > 0 && inputs.size(0) == targets.size(0) &&
            inputs.size(0) > 0,
        "Pipeline: the inputs {} and the targets {} need equally many rows, at least one.",
        inputs.sizes().vec(), targets.sizes().vec());
    TESSERA_CHECK(!is_distributed_tensor(inputs) && !is_distributed_tensor(targets),
                  "Pipeline: pass the whole batch as plain tensors. The pipeline splits it.");
    for (const auto& [name, module, keeps_statistics] : batch_norms) {
      if (splits_batch && inputs.size(0) > 1 && (module->is_training() || !keeps_statistics)) {
        refuse_batch_norm(fmt::format("\"{}\"", name));
      }
    }
    // The ranks of one mesh compare their micro-batches, in their own collectives.
    if (mailbox.meshes().size() > 1) {
      const ScopedValue<std::string_view> op(Recording::op, "Pipeline");
      claim_plain(whole_world, inputs);
      claim_plain(whole_world, targets);
      settle_now(whole_world);
    }
  }

  /// `own` is the same on all ranks of a mesh.
  at::Tensor sum_over_meshes(const at::Tensor& own, std::string_view operation) const {
    if (mailbox.meshes().size() == 1) {
      return own;
    }
    const ScopedValue op(Recording::op, operation);
    const auto& mesh = mailbox.mesh();
    const auto total = own.new_empty(own.sizes());
    everyone_in(mesh.world())
        .all_reduce({.axis = "world"}, {mesh.local_rank() == 0 ? own : at::zeros_like(own)},
                    {total})();
    return total;
  }

  struct Outcome {
    at::Tensor loss;
    /// For the inputs and the targets, on any mesh.
    std::array<bool, 2> has_gradient;
  };

  Outcome run(const at::Tensor& inputs, const at::Tensor& targets, const LossFunction& loss,
              bool trains) {
    const int64_t first = inputs.size(0) * share.begin / all_shares;
    const BatchPart rows{first, inputs.size(0) * share.end / all_shares - first};
    Interpreter interpreter(stages, holdings, mailbox, inputs, targets, rows, loss);
    if (is_dry_run(mailbox.mesh().world()) && rehearsed.empty()) {
      rehearsed = interpreter.rehearse();
      holdings.release_others();
    }
    at::Tensor total;
    try {
      if (trains) {
        holdings.summing_gradients([&] { total = interpreter.run(trains, rehearsed); });
      } else {
        total = interpreter.run(trains, rehearsed);
        mailbox.flush();
      }
    } catch (const std::exception& error) {
      if (stages.meshes > 1 && interpreter.has_begun()) {
        unfinished_step = message_of(error);
      }
      throw;
    }
    const auto has_gradient = interpreter.finish();
    return {sum_over_meshes(total, "pipeline loss"), has_gradient};
  }

  /// A batch that needs a gradient gets all of it on every rank, in one pass through its graph.
  at::Tensor train(const Tensors& batch, const LossFunction& loss) {
    Tensors leaves;
    for (const auto& part : batch) {
      leaves.push_back(part.detach().requires_grad_(part.requires_grad()));
    }
    const auto [total, has_gradient] = run(leaves[0], leaves[1], loss, /*trains=*/true);
    Tensors roots;
    Tensors gradients;
    for (size_t index = 0; index < batch.size(); ++index) {
      if (!has_gradient[index]) {
        continue;
      }
      const auto& own = leaves[index].grad();
      auto sum = sum_over_meshes(own.defined() ? full_tensor(own) : at::zeros_like(batch[index]),
                                 "pipeline batch");
      if (batch[index].requires_grad()) {
        roots.push_back(batch[index]);
        gradients.push_back(std::move(sum));
      }
    }
    if (!roots.empty()) {
      torch::autograd::backward(roots, gradients);
    }
    return total;
  }

  Mailbox mailbox;
  Stages stages;
  /// This pipeline's part of `all_shares`.
  Interval share{0, 0};
  int64_t all_shares = 0;
  Holdings holdings;
  DeviceMesh whole_world;
  bool splits_batch;
  std::vector<BatchNorm> batch_norms;
  Tensors rehearsed;
  /// The message of the exception that ended it on this rank.
  std::optional<std::string> unfinished_step;
};

Pipeline::Pipeline(const World& world, const torch::nn::Module& model, Chain chain,
                   const PipelineLayouts& layouts, const PipelineOptions& options)
    : state_(std::make_unique<State>(world, model, std::move(chain), layouts, options)) {}

Pipeline::Pipeline(Pipeline&&) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&&) noexcept = default;
Pipeline::~Pipeline() = default;

torch::nn::Module& Pipeline::stage() const {
  return *state_->holdings.stage();
}

const DeviceMesh& Pipeline::mesh() const {
  return state_->mailbox.mesh();
}

at::Tensor Pipeline::forward_backward(const at::Tensor& inputs, const at::Tensor& targets,
                                      const LossFunction& loss) {
  state_->check_batch(inputs, targets);
  return state_->train({inputs, targets}, loss);
}

at::Tensor Pipeline::evaluate(const at::Tensor& inputs, const at::Tensor& targets,
                              const LossFunction& loss) {
  state_->check_batch(inputs, targets);
  return state_->run(inputs, targets, loss, /*trains=*/false).loss;
}

bool Pipeline::is_first_holder(const at::Tensor& parameter) const {
  return state_->holdings.is_first_holder(parameter);
}

at::Tensor Pipeline::gather(const std::string& name) {
  return state_->holdings.gather(name);
}

}  // namespace tessera
