#pragma once

#include <tessera/models/exported.h>
#include <tessera/models/plans.h>

// An export from token ids to logits, as a model that `load` and the trainer take.
namespace tessera::detail {

/// Whether a model's source is a .pt2 file.
bool is_exported(const std::filesystem::path& source);

/// Throws unless the file's model maps token ids [batch, length] to logits, in fp32.
models::ModelConfig read_exported_config(const std::filesystem::path& file);
bool is_exported(const models::ModelConfig& config);

/// Its graph runs as one piece, so it has no blocks at which a pipeline could split it.
class ExportedLanguageModel final : public models::LanguageModelImpl {
 public:
  ExportedLanguageModel(ExportedModule exported, models::ModelConfig config);

  at::Tensor embed(const at::Tensor& tokens) override { return tokens; }
  void train(bool on = true) override;

  /// `models::parallelize`, with an inferred plan.
  void parallelize(const DeviceMesh& mesh, const models::PlanOptions& options);
  const ExportedModuleImpl& exported() const { return *exported_; }

  /// These throw unless the export takes a batch of this shape, has an eval mode, and gives logits
  /// that do not depend on later tokens. Every rank must call the last.
  void check_takes(int64_t rows, int64_t length) const;
  void check_can_evaluate() const;
  void check_is_causal(int64_t length);
  /// Runs forward passes that leave the model as it was: in eval mode if it has one, and otherwise
  /// with a draw of their own and the buffers put back.
  void try_out(const std::function<void()>& passes);

 private:
  Tensors inputs_for(const at::Tensor& tokens, const at::Tensor& padding) const;
  at::Tensor enter(const at::Tensor& tokens, const models::AttentionContext& context) override;
  at::Tensor block(size_t index, const at::Tensor& tokens,
                   const models::AttentionContext& context) override;
  at::Tensor leave(const at::Tensor& tokens, const models::AttentionContext& context) override;

  /// Not registered, since its children are registered here under their own names.
  ExportedModule exported_;
};

}  // namespace tessera::detail
