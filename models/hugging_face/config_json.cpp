#include <tessera/models/exported/language_model.h>
#include <tessera/models/family.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

using detail::fail;
using Json = nlohmann::json;

using detail::KnownFamily;

/// Throws unless `given` has the type of `value`.
template <typename Value>
void read_value(const char* key, const Json& given, Value& value) {
  const auto expect = [&](bool holds, const char* kind) {
    TESSERA_CHECK(holds, "{} must be {}, not {:.60}.", key, kind, given.dump());
  };
  if constexpr (std::is_same_v<Value, bool>) {
    expect(given.is_boolean(), "true or false");
  } else if constexpr (std::is_same_v<Value, std::string>) {
    expect(given.is_string(), "a string");
  } else if constexpr (std::is_same_v<Value, double>) {
    expect(given.is_number(), "a number");
  } else if constexpr (std::is_same_v<Value, int64_t>) {
    expect(given.is_number() && std::abs(given.get<double>()) < 1e18 &&
               std::trunc(given.get<double>()) == given.get<double>(),
           "a whole number");
  } else {
    expect(given.is_array(), "a list");
    for (const auto& element : given) {
      read_value(key, element, value.emplace_back());
    }
  }
  value = given.get<Value>();
}

/// The keys of one JSON object, which it reads or writes.
class JsonKeys final : public ConfigKeys {
 public:
  JsonKeys(Json& json, bool is_reading) : json_(json), is_reading_(is_reading) {}

  bool is_reading() const override { return is_reading_; }

  bool has(const char* key) const override {
    return json_.contains(key) && !json_[key].is_null() && json_[key] != Json::object();
  }

  void erase(const char* key) override {
    if (!is_reading_) {
      json_.erase(key);
    }
  }

  void nested(const char* key, const std::function<void(ConfigKeys&)>& keys) override {
    if (!is_reading_) {
      json_[key] = Json::object();
    } else if (!has(key)) {
      return;
    }
    TESSERA_CHECK(json_[key].is_object(), "{} must be an object.", key);
    JsonKeys inner(json_[key], is_reading_);
    keys(inner);
  }

 private:
  void visit(const char* key, Field field) override {
    std::visit(
        [&](auto* value) {
          if (!is_reading_) {
            json_[key] = *value;
          } else if (json_.contains(key) && !json_[key].is_null()) {
            read_value(key, json_[key], *value);
          }
        },
        field);
  }

  bool visit_null(const char* key, bool is_none) override {
    if (is_reading_) {
      return json_.contains(key) && json_[key].is_null();
    }
    json_[key] = nullptr;
    return is_none;
  }

  [[noreturn]] void refuse(const char* key) const override {
    fail("{} is {:.60}, which is not supported.", key, json_[key].dump());
  }

  Json& json_;
  bool is_reading_;
};

ModelConfig parse(Json json) {
  JsonKeys keys(json, /*is_reading=*/true);
  std::string type = keys.has("n_embd") ? "gpt2" : "llama";
  keys("model_type", type);
  TESSERA_CHECK(!keys.has("quantization_config"),
                "quantization_config: quantized models are not supported.");
  keys.refuse_unless("is_causal", true);
  const auto& family = KnownFamily::named(type);
  auto values = family.defaults;
  family.keys(values, keys);
  return KnownFamily::config_from(std::move(values));
}

constexpr const char* kMixtral8x7b = R"({"model_type": "mixtral", "vocab_size": 32000,
  "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 32768, "router_aux_loss_coef": 0.02})";

constexpr const char* kDeepseekV3 = R"({"model_type": "deepseek_v3", "vocab_size": 129280,
  "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
  "num_attention_heads": 128})";

using Presets = std::vector<std::pair<std::string, ModelConfig>>;

Presets make_presets() {
  const auto sized = [](int64_t vocabulary, int64_t hidden, int64_t inner, int64_t layers,
                        int64_t heads, int64_t kv_heads) {
    LlamaConfig config{vocabulary, hidden, inner, layers, heads, kv_heads};
    config.rms_norm_eps = 1e-5;
    if (vocabulary == 128256) {
      config.max_position_embeddings = 8192;
      config.rope.rope_theta = 500000;
    }
    return config;
  };
  return {{"tiny", LlamaConfig()},
          {"small", sized(4096, 256, 768, 4, 8, 4)},
          {"medium", sized(32000, 768, 2048, 12, 12, 4)},
          {"llama3-1b", sized(128256, 2048, 8192, 16, 32, 8)},
          {"llama3-8b", sized(128256, 4096, 14336, 32, 32, 8)},
          {"llama3-70b", sized(128256, 8192, 28672, 80, 64, 8)},
          {"llama3-405b", sized(128256, 16384, 53248, 126, 128, 8)},
          {"mixtral-8x7b", parse(Json::parse(kMixtral8x7b))},
          {"deepseek-v3", parse(Json::parse(kDeepseekV3))}};
}

const Presets& presets() {
  static const auto all = make_presets();
  return all;
}

ModelConfig parse_checked(const Json& json, std::string_view source) {
  try {
    return parse(json);
  } catch (const c10::Error& error) {
    fail("{}: {}", source, detail::message_of(error));
  }
}

std::filesystem::path config_file(const std::filesystem::path& source) {
  return is_directory(source) ? source / "config.json" : source;
}

}  // namespace

ModelConfig read_config(const std::filesystem::path& source) {
  if (detail::is_preset(source) || !exists(source)) {
    std::vector<std::string> names;
    for (const auto& [name, config] : presets()) {
      if (source == name || source == "preset:" + name) {
        return config;
      }
      names.push_back(name);
    }
    fail("the model \"{}\" is not a folder, a file or a preset ({}).", source.string(),
         fmt::join(names, ", "));
  }
  if (detail::is_exported(source)) {
    return detail::read_exported_config(source);
  }
  return parse_checked(detail::read_json(config_file(source)), config_file(source).string());
}

std::string config_json(const ModelConfig& config, const std::filesystem::path& original) {
  Json json = exists(original) && !detail::is_preset(original)
                  ? detail::read_json(config_file(original))
                  : Json::object();
  const auto& family = KnownFamily::of(config);
  json["model_type"] = family.model_types[0];
  json["architectures"] = {family.architecture};
  auto values = KnownFamily::values_of(config);
  JsonKeys keys(json, /*is_reading=*/false);
  family.keys(values, keys);
  // Without these, `transformers` takes the dtype of the stored tensors.
  json.erase("dtype");
  json.erase("torch_dtype");
  return json.dump(2) + "\n";
}

}  // namespace tessera::models

namespace tessera::detail {

bool is_preset(const Path& source) {
  return !exists(models::config_file(source)) &&
         std::ranges::any_of(models::presets(), [&](const auto& preset) {
           return source == preset.first || source == "preset:" + preset.first;
         });
}

bool has_weights(const Path& source) {
  return is_directory(source) && !is_preset(source);
}

models::ModelConfig parse_config(std::string_view text, std::string_view source) {
  return models::parse_checked(parse_json(text, source), source);
}

}  // namespace tessera::detail
