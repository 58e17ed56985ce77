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

 private:
  at::Tensor enter(const at::Tensor& tokens, const models::AttentionContext& context) override;
  at::Tensor block(size_t index, const at::Tensor& tokens,
                   const models::AttentionContext& context) override;
  at::Tensor leave(const at::Tensor& tokens, const models::AttentionContext& context) override;

  /// Not registered, since its children are registered here under their own names.
  ExportedModule exported_;
};

}  // namespace tessera::detail
