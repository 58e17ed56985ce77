#include <tessera/dtensor/extension.h>
#include <tessera/models/family.h>
#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/models/hugging_face/peft.h>
#include <tessera/models/hugging_face/stored_weights.h>
#include <tessera/plans/state_dict.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

namespace tessera::detail {
namespace {

/// Keys that choose layers are not listed, since the names of the stored tensors show their effect.
constexpr std::string_view kUnsupportedAdapterKeys =
    "use_dora use_qalora use_bdlora rank_pattern alpha_pattern modules_to_save lora_bias "
    "layer_replication trainable_token_indices alora_invocation_tokens target_parameters "
    "arrow_config megatron_config";

LoraOptions read_adapter_config(const Path& path) {
  auto json = read_json(path);
  const auto expect = [&](bool holds, const std::string& key, const char* wanted) {
    TESSERA_CHECK(holds, "{}: {} must be {}, not {:.60}.", path.string(), key, wanted,
                  json[key].dump());
  };
  const auto is_off = [&](const std::string& key) {
    return json[key].empty() || json[key] == false;
  };
  for (const auto& key : split(kUnsupportedAdapterKeys)) {
    expect(is_off(key), key, "off, since it is not supported");
  }
  expect(json["peft_type"] == "LORA", "peft_type", "\"LORA\"");
  expect(is_off("bias") || json["bias"] == "none", "bias", "\"none\"");
  const auto start = json["init_lora_weights"];
  expect(!start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal",
         "init_lora_weights", "a method that leaves the base weights alone");
  expect(json["r"].is_number_unsigned() && json["r"] > 0, "r", "a positive whole number");
  for (const char* key : {"lora_alpha", "lora_dropout"}) {
    expect(json[key].is_number() || json[key].is_null(), key, "a number");
  }
  expect(is_off("use_rslora") || json["use_rslora"] == true, "use_rslora", "true or false");
  return {.rank = json["r"],
          .alpha = json["lora_alpha"].is_null() ? 8 : json["lora_alpha"].get<double>(),
          .use_rslora = !is_off("use_rslora"),
          .dropout = json["lora_dropout"].is_null() ? 0 : json["lora_dropout"].get<double>()};
}

/// If PEFT's tensor is a copy of one of the model's own, the name of that one. Otherwise empty.
std::string base_weight_name(std::string name) {
  constexpr std::string_view kBaseLayer = ".base_layer.";
  const size_t place = name.rfind(kBaseLayer);
  return name.starts_with(kAdapterPrefix) && place != std::string::npos
             ? name.replace(place, kBaseLayer.size(), ".").substr(std::strlen(kAdapterPrefix))
             : "";
}

/// PEFT saves the copy in the dtype that the model was loaded in, which may be a narrower one.
bool is_copy_of(const StoredTensor& copy, const StoredTensor& original) {
  constexpr int64_t kRowsAtOnce = 1024;
  if (copy.sizes != original.sizes || copy.sizes.empty()) {
    return false;
  }
  auto rows = whole_region(copy.sizes);
  for (int64_t first = 0; first < copy.sizes[0]; first += kRowsAtOnce) {
    rows[0] = {{first, std::min(first + kRowsAtOnce, copy.sizes[0])}};
    if (!copy.read(rows).equal(original.read(rows).to(copy.dtype))) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::string adapter_config_json(const models::LanguageModelImpl& model, const Path& base) {
  const auto adapters = adapters_of(model);
  TESSERA_CHECK(!adapters.empty(), "export_adapter: the model has no adapter.");
  const auto& options = adapters[0].options;
  std::vector<std::string> layers;
  for (const auto& adapter : adapters) {
    TESSERA_CHECK(adapter.options == options, "export_adapter: {} has other options than {}.",
                  adapter.name, adapters[0].name);
    layers.push_back(adapter.name);
  }
  const nlohmann::json json{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base.string()},
      {"r", options.rank},
      {"lora_alpha", options.alpha.value_or(2 * static_cast<double>(options.rank))},
      {"lora_dropout", options.dropout},
      {"use_rslora", options.use_rslora},
      {"bias", "none"},
      {"fan_in_fan_out", KnownFamily::of(model.config()).names.are_blocks_transposed},
      {"target_modules", layers}};
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

PeftFolder::PeftFolder(const Path& folder)
    : folder_(folder),
      options_(read_adapter_config(folder / kAdapterConfigFile)),
      weights_(folder / kAdapterFile) {}

void PeftFolder::add_adapters(models::LanguageModelImpl& model) const {
  std::vector<std::string> layers;
  const auto modules = model.named_modules();
  for (const auto& [name, tensor] : weights_.tensors) {
    if (!base_weight_name(name).empty()) {
      continue;
    }
    const bool is_first = name.ends_with(".lora_A.weight");
    TESSERA_CHECK(
        name.starts_with(kAdapterPrefix) && (is_first || name.ends_with(".lora_B.weight")),
        "{}: {} is not part of a Linear's adapter, and no other kind is supported.",
        folder_.string(), name);
    const size_t start = std::strlen(kAdapterPrefix);
    const auto layer = name.substr(start, name.rfind(".lora_") - start);
    TESSERA_CHECK(modules.contains(layer),
                  "{} is an adapter for another model: this one has no {}.", folder_.string(),
                  layer);
    if (is_first) {
      TESSERA_CHECK(tensor.sizes.size() == 2 && tensor.sizes[0] == options_.rank,
                    "{}: {} has the shape {}, but r is {}.", folder_.string(), name, tensor.sizes,
                    options_.rank);
      layers.push_back(layer);
    }
  }
  add_lora(model, layers, options_);
}

void PeftFolder::check_base_weights(const models::LanguageModelImpl& model,
                                    const Path& source) const {
  std::optional<StoredWeights> base;
  for (const auto& [name, copy] : weights_.tensors) {
    const auto own = base_weight_name(name);
    if (own.empty()) {
      continue;
    }
    if (!base && has_weights(source)) {
      base.emplace(model, source);
    }
    TESSERA_CHECK(base && base->tensors.contains(own) && is_copy_of(copy, base->tensors.at(own)),
                  "{} holds another {} than {} has. Give the model that the adapters were trained "
                  "on, or merge them with PEFT.",
                  folder_.string(), own, source.string());
  }
}

void PeftFolder::load_adapters(models::LanguageModelImpl& model) const {
  StateDict state;
  for (const auto& adapter : adapters_of(model)) {
    state[kAdapterPrefix + adapter.name + ".lora_A.weight"] = adapter.a;
    state[kAdapterPrefix + adapter.name + ".lora_B.weight"] = adapter.b;
  }
  Shapes found;
  for (const auto& [name, tensor] : weights_.tensors) {
    if (base_weight_name(name).empty()) {
      found[name] = tensor.sizes;
    }
  }
  check_shapes(shapes_of(state), found, folder_.string());
  for (const auto& [name, tensor] : state) {
    overwrite(tensor, [&](const Region& region) { return weights_.tensors.at(name).read(region); });
  }
}

}  // namespace tessera::detail
