#pragma once

#include <tessera/models/config_keys.h>
#include <tessera/models/plans.h>

namespace tessera::models {

/// How a model's tensors are stored in a Hugging Face folder. The defaults are Llama's.
struct StoredNames {
  /// Starts the name of every tensor but the head's. A file may leave it out.
  std::string prefix = "model.";
  /// The weight that a tied head shares.
  std::string embedding = "model.embed_tokens.weight";
  /// Name suffixes of stored tensors that loading skips: tables and masks that the model computes.
  std::vector<std::string> derived{".rotary_emb.inv_freq"};
  /// Whether the matrices of the blocks are stored as [inputs, outputs].
  bool are_blocks_transposed = false;
  /// Parts of the model's names, and what files have in their place. A file may use either.
  std::vector<std::pair<std::string, std::string>> renamed;
  /// If each expert is stored by itself: the names of its gate, up and down layers. A file may also
  /// have them stacked, as the model does.
  std::vector<std::string> expert_layers;
  /// Whether a file may have a block after the last, for predicting further tokens. It is ignored.
  bool may_have_spare_block = false;
};

/// All that the library knows of one kind of model. `Config` is a type of the family's own, with a
/// member `vocab_size`.
template <typename Config>
struct ModelFamily {
  /// The values of "model_type" that it reads, ignoring case. It writes the first.
  std::vector<std::string> model_types;
  /// The class in `transformers`.
  std::string architecture;
  /// The values of keys that a file leaves out.
  Config defaults{};
  std::function<void(Config&, ConfigKeys&)> keys;
  /// Throws an error that names the key, if a value cannot work.
  std::function<ModelOutline(const Config&)> outline;
  std::function<LanguageModel(const Config&)> build;
  /// Tensor parallelism over `degree` ranks.
  std::function<ParallelPlan(const Config&, int64_t degree, const PlanOptions&)> plan;
  StoredNames names;
};

/// A family whose model is a Decoder. `keys` lists those that `shape_keys` does not.
template <std::derived_from<LlamaConfig> Config>
ModelFamily<Config> decoder_family(std::string model_type, const std::string& architecture,
                                   Config defaults, void (*keys)(Config&, ConfigKeys&),
                                   DecoderParts (*describe)(const Config&)) {
  return {.model_types = {std::move(model_type)},
          .architecture = architecture,
          .defaults = std::move(defaults),
          .keys =
              [=](Config& config, ConfigKeys& file) {
                shape_keys(config, file);
                keys(config, file);
              },
          .outline =
              [=](const Config& config) {
                check_shape(config);
                return decoder_outline(describe(config));
              },
          .build =
              [=](const Config& config) {
                return LanguageModel(std::shared_ptr<LanguageModelImpl>(
                    std::make_shared<DecoderImpl>(architecture, config, describe(config))));
              },
          .plan =
              [=](const Config& config, int64_t degree, const PlanOptions& options) {
                return decoder_plan(describe(config), degree, options);
              }};
}

}  // namespace tessera::models

namespace tessera::detail {

/// A family in the registry, with the type of its config erased.
struct KnownFamily : models::ModelFamily<std::any> {
  template <typename Config>
  explicit KnownFamily(const models::ModelFamily<Config>& family)
      : ModelFamily{
            .model_types = family.model_types,
            .architecture = family.architecture,
            .defaults = family.defaults,
            .keys =
                [=](std::any& config, models::ConfigKeys& file) {
                  family.keys(std::any_cast<Config&>(config), file);
                },
            .outline =
                [=](const std::any& config) {
                  return family.outline(std::any_cast<const Config&>(config));
                },
            .build =
                [=](const std::any& config) {
                  return family.build(std::any_cast<const Config&>(config));
                },
            .plan =
                [=](const std::any& config, int64_t degree, const models::PlanOptions& options) {
                  return family.plan(std::any_cast<const Config&>(config), degree, options);
                },
            .names = family.names} {}

  static void add(KnownFamily family);
  /// Throws an error that lists the known types.
  static const KnownFamily& named(const std::string& model_type);
  static const KnownFamily& of(const models::ModelConfig& config) { return *config.family_; }
  static const std::any& values_of(const models::ModelConfig& config) { return config.values_; }
  static models::ModelConfig config_from(std::any values) {
    return {std::move(values), models::ModelConfig::Erased()};
  }
};

/// The library's own families.
std::vector<KnownFamily> built_in_families();

}  // namespace tessera::detail

namespace tessera::models {

/// From now on `read_config`, `load`, `export_model` and `train` know the family. Every rank must
/// register it.
template <typename Config>
void register_family(const ModelFamily<Config>& family) {
  detail::KnownFamily::add(detail::KnownFamily(family));
}

}  // namespace tessera::models
