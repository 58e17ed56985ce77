#include <fmt/ranges.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/dtensor/torch_hooks/split_batch.h>
#include <tessera/pipeline/holdings.h>
#include <tessera/pipeline/interpreter.h>
#include <tessera/pipeline/outputs.h>
#include <tessera/pipeline/pipeline.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera {

using namespace detail;

namespace {

void check_ranks_agree(const World& world, const torch::nn::Module& model,
                       const std::vector<DeviceMesh>& meshes, const PipelineLayouts& layouts,
                       const PipelineOptions& options) {
  // The weights that are yet to be drawn follow from the generator.
  const auto drifted = everyone_in(world).dissenters(peek_random_key());
  TESSERA_CHECK(drifted.empty(),
                "Pipeline: the seed or the state of LibTorch's default generator on {} differs "
                "from that on rank 0. {}",
                name_ranks(drifted), kGeneratorAdvice);
  auto hash = mix(static_cast<uint64_t>(options.dtype), options.recompute ? 1 : 0);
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
  TESSERA_CHECK(
      different.empty(),
      "Pipeline: the layouts or the model on {} differ from those on rank 0, or the options do.",
      name_ranks(different));
}

void check_placements_agree(const World& world, const std::vector<Stages>& pipelines) {
  uint64_t hash = 0;
  for (const auto& stages : pipelines) {
    hash = mix_all(hash, stages.placement);
  }
  const auto different = everyone_in(world).dissenters(hash);
  TESSERA_CHECK(different.empty(),
                "Pipeline: the schedule on {} places the stages otherwise than that on rank 0.",
                name_ranks(different));
}

/// Returns the number of rows.
int64_t check_fields(const Batch& batch) {
  std::set<int64_t> rows;
  for (const auto& [name, field] : batch) {
    if (field.defined()) {
      TESSERA_CHECK(!is_distributed_tensor(field),
                    "Pipeline: pass the whole batch as plain tensors. The pipeline splits it.");
      rows.insert(field.dim() > 0 ? field.size(0) : 0);
    }
  }
  TESSERA_CHECK(rows.size() == 1 && *rows.begin() > 0,
                "Pipeline: the fields of a batch need equally many rows, at least one, but it has "
                "{}.",
                describe_fields(batch));
  return *rows.begin();
}

Batch batch_of(const at::Tensor& inputs, const at::Tensor& targets) {
  return {{"inputs", inputs}, {"targets", targets}};
}

BatchLossFunction of_first_output(const LossFunction& loss) {
  return [&loss](const Tensors& outputs, const Batch& micro_batch) {
    TESSERA_CHECK(!outputs.empty(), "Pipeline: the last segment leaves no tensor for the loss.");
    return loss(outputs[0], micro_batch.at("targets"));
  };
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
        staged{.chain = std::move(chain), .options = options},
        pipelines(prepare(model, layouts)),
        own(*std::ranges::find_if(pipelines,
                                  [&](const Stages& each) { return each.has(mailbox.own()); })),
        holdings(model, staged.chain, meshes_of_segments(pipelines), mailbox),
        whole_world(world, {{"world", world.size()}}),
        splits_batch(layouts.size() > 1 || layouts[0].micro_batches > 1),
        batch_norms(find_batch_norms<torch::nn::BatchNorm1d, torch::nn::BatchNorm2d,
                                     torch::nn::BatchNorm3d>(model)) {
    staged.module = holdings.stage().get();
    for (const auto& parameter : holdings.stage()->parameters()) {
      staged.reduces_each_pass |= state_of(parameter)->spec->marks.storage != 0;
    }
    if (!is_dry_run(world)) {
      holdings.release_others();
      auto peers = holdings.partners();
      peers.merge(own.neighbours_of(mailbox.own()));
      mailbox.connect(peers);
    }
  }

  std::vector<Stages> prepare(const torch::nn::Module& model, const PipelineLayouts& layouts) {
    TESSERA_CHECK(!staged.chain.empty(), "Pipeline: the chain has no segment.");
    const ScopedValue<std::string_view> op(Recording::op, "Pipeline");
    const auto& world = mailbox.mesh().world();
    check_ranks_agree(world, model, mailbox.meshes(), layouts, staged.options);
    auto placed = place_stages(staged.chain, layouts, staged.options.schedule);
    check_placements_agree(world, placed);
    check_module(model, mailbox.mesh(), "Pipeline", "");
    adopt_module(model, mailbox.mesh());
    return placed;
  }

  /// Throws if an earlier step failed on this rank. The other stages are still in that step, so
  /// this ends the job even if the caller catches the error.
  void refuse_after_unfinished_step() const {
    try {
      TESSERA_CHECK(!unfinished_step, "Pipeline: no step can follow one that a stage has left: {}",
                    *unfinished_step);
    } catch (const std::exception& error) {
      Job::report(error);
      throw;
    }
  }

  /// Returns the number of rows.
  int64_t check_batch(const Batch& batch) const {
    refuse_after_unfinished_step();
    const int64_t rows = check_fields(batch);
    for (const auto& [name, module, keeps_statistics] : batch_norms) {
      if (splits_batch && rows > 1 && (module->is_training() || !keeps_statistics)) {
        refuse_batch_norm(fmt::format("\"{}\"", name));
      }
    }
    // Check that all meshes have the same batch. With one mesh, the collectives of the step compare
    // the micro-batches anyway.
    if (mailbox.meshes().size() > 1) {
      const ScopedValue<std::string_view> op(Recording::op, "Pipeline");
      uint64_t names = 0;
      for (const auto& [name, field] : batch) {
        names = mix(mix_bytes(names, name), field.defined() ? 1 : 0);
        if (field.defined()) {
          claim_plain(whole_world, field);
        }
      }
      claim_value(whole_world, Claim::Kind::PlainTensor, names, /*is_made_by_all=*/true);
      settle_now(whole_world);
    }
    return rows;
  }

  /// `part` is the same on all ranks of a mesh.
  at::Tensor sum_over_meshes(const at::Tensor& part, std::string_view operation) const {
    if (mailbox.meshes().size() == 1) {
      return part;
    }
    const ScopedValue op(Recording::op, operation);
    const auto& mesh = mailbox.mesh();
    const auto total = part.new_empty(part.sizes());
    everyone_in(mesh.world())
        .all_reduce({.axis = "world"}, {mesh.local_rank() == 0 ? part : at::zeros_like(part)},
                    {total})();
    return total;
  }

  StepResult run(const StepRequest& request) {
    Interpreter interpreter(staged, own, holdings, mailbox, request);
    if (is_dry_run(mailbox.mesh().world()) && !rehearsed) {
      rehearsed = interpreter.rehearse();
      holdings.release_others();
    }
    const auto run_schedule = [&] { interpreter.run(rehearsed ? &*rehearsed : nullptr); };
    try {
      if (request.trains) {
        holdings.summing_gradients(run_schedule);
      } else {
        run_schedule();
        mailbox.flush();
      }
    } catch (const std::exception& error) {
      if (own.meshes > 1 && interpreter.has_begun()) {
        unfinished_step = message_of(error);
      }
      throw;
    }
    return interpreter.finish();
  }

  /// Runs a training step. A field that requires a gradient gets all of it on every rank, in one
  /// backward pass through the graph that made the field.
  at::Tensor train(const Batch& batch, const BatchLossFunction& loss) {
    const int64_t rows = check_batch(batch);
    Batch leaves;
    for (const auto& [name, field] : batch) {
      leaves[name] = field.defined() ? field.detach().requires_grad_(field.requires_grad()) : field;
    }
    const auto result = run({.batch = leaves, .rows = rows, .loss = &loss, .trains = true});
    const auto total = sum_over_meshes(result.loss, "pipeline loss");
    Tensors roots;
    Tensors gradients;
    for (const auto& name : result.fields_with_gradient) {
      const auto& field = batch.at(name);
      const auto& part = leaves.at(name).grad();
      auto sum = sum_over_meshes(part.defined() ? full_tensor(part) : at::zeros_like(field),
                                 "pipeline batch");
      if (field.requires_grad()) {
        roots.push_back(field);
        gradients.push_back(std::move(sum));
      }
    }
    if (!roots.empty()) {
      torch::autograd::backward(roots, gradients);
    }
    return total;
  }

  Mailbox mailbox;
  StagedModel staged;
  std::vector<Stages> pipelines;
  /// The pipeline that this rank is part of.
  const Stages& own;
  Holdings holdings;
  DeviceMesh whole_world;
  bool splits_batch;
  std::vector<BatchNorm> batch_norms;
  std::optional<Rehearsal> rehearsed;
  /// If an exception has ended a step early on this rank, its message.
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

at::Tensor Pipeline::forward_backward(const Batch& batch, const BatchLossFunction& loss) {
  return state_->train(batch, loss);
}

at::Tensor Pipeline::evaluate(const Batch& batch, const BatchLossFunction& loss) {
  const int64_t rows = state_->check_batch(batch);
  const auto result = state_->run({.batch = batch, .rows = rows, .loss = &loss});
  return state_->sum_over_meshes(result.loss, "pipeline loss");
}

Tensors Pipeline::forward(const Batch& batch) {
  TESSERA_CHECK(!is_dry_run(mesh().world()) || state_->mailbox.meshes().size() == 1,
                "Pipeline: explain cannot run `forward` on several meshes, since no other rank is "
                "there to give the outputs. Explain `evaluate` instead.");
  const int64_t rows = state_->check_batch(batch);
  const auto result = state_->run({.batch = batch, .rows = rows});
  return gather_outputs(state_->mailbox, state_->pipelines, rows, result.outputs);
}

at::Tensor Pipeline::forward_backward(const at::Tensor& inputs, const at::Tensor& targets,
                                      const LossFunction& loss) {
  return forward_backward(batch_of(inputs, targets), of_first_output(loss));
}

at::Tensor Pipeline::evaluate(const at::Tensor& inputs, const at::Tensor& targets,
                              const LossFunction& loss) {
  return evaluate(batch_of(inputs, targets), of_first_output(loss));
}

bool Pipeline::is_first_holder(const at::Tensor& parameter) const {
  return state_->holdings.is_first_holder(parameter);
}

at::Tensor Pipeline::gather(const std::string& name) {
  return state_->holdings.gather(name);
}

}  // namespace tessera
