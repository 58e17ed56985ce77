#pragma once

#include <tessera/plans/parallelize.h>

// PyTorch's styles, with two differences. Outputs stay distributed unless `use_local_output` is
// set. And a tensor knows its own layout, a plain one being replicated, so `input_layouts` matters
// only with `use_local_input`, which says that a plain input is this rank's part.
namespace tessera {

/// One for each argument or result. `std::nullopt` leaves that one alone.
using OptionalPlacements = std::vector<std::optional<Placement>>;

namespace detail {

struct LayerOptions {
  std::string describe(std::string_view style) const;

  std::optional<Placement> input;
  std::optional<Placement> output;
  bool local_input = false;
  bool local_output = false;
  ShardOptions cut;
};

template <typename Style>
class BoundaryStyle : public ParallelStyle {
 public:
  /// Treats a plain input as this rank's shard, and not as a replicated tensor.
  Style& use_local_input(bool enabled = true) { return set(options_.local_input, enabled); }
  /// Passes on this rank's shard as a plain tensor, in place of the distributed one.
  Style& use_local_output(bool enabled = true) { return set(options_.local_output, enabled); }

 protected:
  // NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): LayerStyle derives from it too
  BoundaryStyle() = default;

  template <typename Field, typename Value>
  Style& set(Field& field, Value value) {
    field = value;
    return static_cast<Style&>(*this);
  }

  LayerOptions options_;
};

template <typename Style>
class LayerStyle : public BoundaryStyle<Style> {
 public:
  Style& input_layouts(Placement placement) { return this->set(this->options_.input, placement); }
  Style& output_layouts(Placement placement) { return this->set(this->options_.output, placement); }
  /// Where the weight may be split into shards, for fused projections and to keep heads whole.
  Style& shard_options(ShardOptions options) { return this->set(this->options_.cut, options); }

 private:
  friend Style;
  LayerStyle() = default;
};

}  // namespace detail

/// Shards a Linear or a convolution by output features, or an Embedding or an EmbeddingBag by
/// features. The input is replicated, and the output is sharded by features by default. Any module
/// with a 2-D "weight" counts as a Linear. It also shards the query, key and value projections of a
/// MultiheadAttention by heads, a grouped convolution by groups, and a batch norm by channels.
class ColwiseParallel final : public detail::LayerStyle<ColwiseParallel> {
 public:
  std::string describe() const override;
  void apply(ModulePlan& plan) const override;
};

/// Shards a Linear or a convolution by input features, an Embedding or an EmbeddingBag by
/// vocabulary, or the output projection of a MultiheadAttention by heads. The partial outputs are
/// reduced at once, to Replicate by default.
class RowwiseParallel final : public detail::LayerStyle<RowwiseParallel> {
 public:
  std::string describe() const override;
  void apply(ModulePlan& plan) const override;
};

/// Places a module's own parameters and buffers whose names match `name`, which may have wildcards.
/// A product, convolution or lookup that uses one acts as a row layer if it sums over the sharded
/// dim, and otherwise as a column layer. So with Replicate, it shares its input's boundary with the
/// column layers beside it.
class ShardParameter final : public ParallelStyle {
 public:
  ShardParameter(std::string name, Placement placement)
      : name_(std::move(name)), placement_(placement) {}
  /// Where the result of each such op goes.
  ShardParameter& output_layouts(Placement placement) {
    output_ = placement;
    return *this;
  }

  std::string describe() const override;
  void apply(ModulePlan& plan) const override;

 private:
  std::string name_;
  Placement placement_;
  std::optional<Placement> output_;
};

/// Runs a module with replicated parameters, such as a norm, on a shard of the sequence.
class SequenceParallel final : public detail::BoundaryStyle<SequenceParallel> {
 public:
  SequenceParallel() { sequence_dim(1); }
  SequenceParallel& sequence_dim(int64_t dim) { return set(options_.input, Shard(dim)); }

  std::string describe() const override;
  void apply(ModulePlan& plan) const override;
};

/// Redistributes a module's arguments. The lists may name more arguments than a call passes.
class PrepareModuleInput final : public detail::BoundaryStyle<PrepareModuleInput> {
 public:
  PrepareModuleInput(OptionalPlacements input_layouts, OptionalPlacements desired_input_layouts);
  /// Where a shard is to become Replicate, only the shard is saved, and backward gathers it again.
  PrepareModuleInput& recompute_gather(bool enabled = true) { return set(recomputes_, enabled); }

  std::string describe() const override;
  void apply(ModulePlan& plan) const override;

 private:
  OptionalPlacements given_;
  OptionalPlacements desired_;
  bool recomputes_ = false;
};

/// Redistributes a module's results.
class PrepareModuleOutput final : public detail::BoundaryStyle<PrepareModuleOutput> {
 public:
  PrepareModuleOutput(OptionalPlacements output_layouts, OptionalPlacements desired_output_layouts);

  std::string describe() const override;
  void apply(ModulePlan& plan) const override;

 private:
  OptionalPlacements given_;
  OptionalPlacements desired_;
};

/// Spreads the experts of a `models::Mixture` over the mesh, as evenly as their number allows. For
/// a module of your own that calls `mix_experts`, it shards dim 0 of each parameter of three dims.
class ExpertParallel final : public ParallelStyle {
 public:
  std::string describe() const override;
  void apply(ModulePlan& plan) const override;
};

/// Shards the sequence in a module's first argument, in a zigzag that balances causal attention.
/// What is computed from it stays sharded. In `attend` and `scaled_dot_product_attention`, each
/// rank keeps its queries and gathers the keys and values.
class ContextParallel final : public ParallelStyle {
 public:
  ContextParallel& sequence_dim(int64_t dim) {
    dim_ = dim;
    return *this;
  }

  std::string describe() const override;
  void apply(ModulePlan& plan) const override;

 private:
  int64_t dim_ = 1;
};

/// Shards dim 0 of the weight of each named Linear or Embedding: its outputs, or its vocabulary.
void column_parallel(torch::nn::Module& root, const std::vector<std::string>& names,
                     const DeviceMesh& mesh, ShardOptions options = {});
/// Shards dim 1: a Linear's inputs, or an Embedding's features.
void row_parallel(torch::nn::Module& root, const std::vector<std::string>& names,
                  const DeviceMesh& mesh, ShardOptions options = {});

}  // namespace tessera
