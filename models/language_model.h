#pragma once

#include <tessera/dtensor/cross_entropy.h>
#include <tessera/models/attention_context.h>
#include <tessera/pipeline/chain.h>
#include <tessera/plans/infer_plan.h>
#include <tessera/plans/module.h>

namespace tessera::models {

/// For a module with parameters that are neither matrices nor biases, and that start at random.
class DrawsOwnWeights {
 public:
  /// Fills the module's parameter of this name from a normal distribution.
  using Draw = std::function<void(const std::string& name, double deviation)>;

  virtual ~DrawsOwnWeights() = default;
  virtual void draw_weights(const Draw& draw) const = 0;
};

/// Asks a model's chain for a loss, in place of the logits.
struct LossRequest {
  /// The weight of the balancing loss, which the blocks with experts then add to the loss. Tokens
  /// at which the field "counted", or else "attention_mask", is zero are left out of it.
  double balancing_weight = 0;
  /// If it is defined, [blocks, experts + 1], each pass that records a graph adds this rank's part
  /// of how often each expert is chosen, and of the block's balancing loss.
  at::Tensor routing_totals;
};

/// What all families have in common. They are one-process code, and their parameters have Hugging
/// Face's names.
class LanguageModelImpl : public torch::nn::Module, public detail::HasLongSequences {
 public:
  /// Logits [batch, length, vocabulary] from `tokens` [batch, length]. The others have that shape
  /// too. `attention_mask` is zero at padding. `documents` numbers the examples that are packed
  /// into each row: they do not see each other, and each starts at position 0.
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& attention_mask = {},
                     const at::Tensor& position_ids = {}, const at::Tensor& documents = {});
  /// The same from the embeddings of the tokens, [batch, length, width].
  at::Tensor forward_embeddings(const at::Tensor& embeddings, const at::Tensor& attention_mask = {},
                                const at::Tensor& position_ids = {},
                                const at::Tensor& documents = {});
  /// The mean `cross_entropy` of the logits against `targets`. Where the logits would be large, the
  /// head and the loss take a chunk of tokens at a time, and the hooks of "lm_head" do not run.
  at::Tensor loss(const at::Tensor& tokens, const at::Tensor& targets,
                  const at::Tensor& attention_mask = {}, const at::Tensor& position_ids = {},
                  const at::Tensor& documents = {});
  virtual at::Tensor embed(const at::Tensor& tokens) = 0;

  /// The same pass as segments: the embeddings, each block, and the head. It takes a batch with the
  /// field "inputs", and any of "attention_mask", "position_ids" and "documents".
  Chain chain();

  /// The transformer blocks, in order.
  const std::vector<std::shared_ptr<Module>>& layers() const { return layers_; }
  const ModelConfig& config() const { return config_; }
  int64_t vocab_size() const { return config_.outline().vocab_size; }

  /// While this is set, passes fill it and give the logits of the last position alone.
  std::shared_ptr<KeyValueCache> cache;
  /// While this is set, the last segment of `chain` gives the sum of the losses against the field
  /// "targets", computed as by `loss`.
  std::optional<LossRequest> loss_request;

 protected:
  LanguageModelImpl(std::string name, ModelConfig config);

  /// From the embeddings to the first block's input.
  virtual at::Tensor enter(const at::Tensor& embeddings, const AttentionContext& context) = 0;
  virtual at::Tensor block(size_t index, const at::Tensor& hidden,
                           const AttentionContext& context) = 0;
  /// From the last block's output to the logits.
  virtual at::Tensor leave(const at::Tensor& hidden, const AttentionContext& context) = 0;

  struct HeadInput {
    at::Tensor features;
    LinearHead head;
  };
  /// What `leave` would multiply with the weight of "lm_head". Without it, a loss needs all the
  /// logits.
  virtual std::optional<HeadInput> head_input(const at::Tensor& /*hidden*/) { return std::nullopt; }

  /// Registers a head with a weight of its own, or with that of `embedding`.
  nn::Linear register_head(const nn::Embedding& embedding, bool is_tied);
  /// Draws matrices from a normal distribution, zeroes biases, and calls each `draw_weights`. A
  /// parameter's values depend only on the seed and its name.
  void initialize(double deviation);

  std::vector<std::shared_ptr<Module>> layers_;
  /// The names of the modules that `embed` and `enter` use, and of those that `leave` uses.
  std::vector<std::string> entry_modules_;
  std::vector<std::string> exit_modules_;
  std::vector<Rope> ropes_;

 private:
  /// The tensors of a pass besides its tokens, in the order of `forward`'s arguments.
  using Extras = std::array<at::Tensor, 3>;

  AttentionContext describe(const at::Tensor& input, const Extras& extras);
  /// With `targets`, the last segment gives the sum of their losses.
  at::Tensor run_segment(size_t index, const at::Tensor& hidden, const AttentionContext& context,
                         const at::Tensor& targets);
  at::Tensor run_segments(const at::Tensor& embeddings, const Extras& extras,
                          const at::Tensor& targets);
  at::Tensor total_loss(const at::Tensor& hidden, const AttentionContext& context,
                        const at::Tensor& targets);

  ModelConfig config_;
};

TESSERA_MODULE(LanguageModel);

}  // namespace tessera::models
