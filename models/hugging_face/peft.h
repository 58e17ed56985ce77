#pragma once

#include <tessera/models/language_model.h>
#include <tessera/plans/lora.h>
#include <tessera/runtime/io/safetensors.h>

// Adapters as Hugging Face's PEFT stores them.
namespace tessera::detail {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
/// Comes before the dotted name of each tensor.
inline constexpr const char* kAdapterPrefix = "base_model.model.";

/// The text of an adapter_config.json for the model's adapters, whose options must be equal.
std::string adapter_config_json(const models::LanguageModelImpl& model, const Path& base);

class PeftFolder {
 public:
  /// A key that would change the result, and that is not implemented, is an error that names it.
  explicit PeftFolder(const Path& folder);

  /// Gives the model new adapters on the layers that the folder has one for.
  void add_adapters(models::LanguageModelImpl& model) const;
  /// PEFT saves an adapted head's own weight too. Throws unless each such weight is the one that
  /// the model gets from `source`.
  void check_base_weights(const models::LanguageModelImpl& model, const Path& source) const;
  /// Reads the folder's values into those adapters. Each rank reads only its part.
  void load_adapters(models::LanguageModelImpl& model) const;

 private:
  Path folder_;
  LoraOptions options_;
  SafetensorsFile weights_;
};

}  // namespace tessera::detail
