#include <tessera/models/config.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

using detail::fail;
using Json = nlohmann::json;

// One list of each config's keys serves both reading and writing.
#define FIELD(name) visit(#name, config.name)

template <typename Visit>
void for_each_field(RopeConfig& config, Visit& visit) {
  FIELD(rope_type);
  FIELD(rope_theta);
  FIELD(factor);
  FIELD(original_max_position_embeddings);
  FIELD(low_freq_factor);
  FIELD(high_freq_factor);
  FIELD(beta_fast);
  FIELD(beta_slow);
  FIELD(attention_factor);
  FIELD(mscale);
  FIELD(mscale_all_dim);
  FIELD(truncate);
}

template <typename Visit>
void for_each_field(LlamaConfig& config, Visit& visit) {
  FIELD(vocab_size);
  FIELD(hidden_size);
  FIELD(intermediate_size);
  FIELD(num_hidden_layers);
  FIELD(num_attention_heads);
  FIELD(num_key_value_heads);
  FIELD(head_dim);
  FIELD(max_position_embeddings);
  FIELD(rms_norm_eps);
  FIELD(tie_word_embeddings);
  FIELD(attention_bias);
  FIELD(mlp_bias);
  FIELD(attention_dropout);
  FIELD(pad_token_id);
  FIELD(initializer_range);
}

template <typename Visit>
void for_each_field(MotifConfig& config, Visit& visit) {
  for_each_field(static_cast<LlamaConfig&>(config), visit);
  FIELD(attn_rms_norm_eps);
}

template <typename Visit>
void for_each_field(Gpt2Config& config, Visit& visit) {
  FIELD(vocab_size);
  FIELD(n_embd);
  FIELD(n_layer);
  FIELD(n_head);
  FIELD(n_positions);
  FIELD(n_inner);
  FIELD(layer_norm_epsilon);
  FIELD(activation_function);
  FIELD(resid_pdrop);
  FIELD(embd_pdrop);
  FIELD(attn_pdrop);
  FIELD(scale_attn_weights);
  FIELD(scale_attn_by_inverse_layer_idx);
  FIELD(rotary_emb_fraction);
  FIELD(tie_word_embeddings);
  FIELD(initializer_range);
}

#undef FIELD

/// `transformers` takes these for GPT-2's own keys.
constexpr std::array kGpt2Aliases{std::pair("hidden_size", &Gpt2Config::n_embd),
                                  std::pair("num_hidden_layers", &Gpt2Config::n_layer),
                                  std::pair("num_attention_heads", &Gpt2Config::n_head),
                                  std::pair("max_position_embeddings", &Gpt2Config::n_positions)};

/// `transformers` would take a rotary GPT-2 for a plain one, but refuses a type that it lacks.
const char* const kRotaryGpt2 = "rotary_gpt2";

/// Leaves a value alone where its key is absent or null.
struct Reader {
  bool has(const char* key) const { return json.contains(key) && !json[key].is_null(); }

  template <typename Value>
  void operator()(const char* key, std::optional<Value>& value) const {
    if (has(key)) {
      (*this)(key, value.emplace());
    }
  }

  template <typename Value>
  void operator()(const char* key, Value& value) const {
    if (!has(key)) {
      return;
    }
    const auto& given = json[key];
    const auto expect = [&](bool holds, const char* kind) {
      TESSERA_CHECK(holds, "{} must be {}, not {:.60}.", key, kind, given.dump());
    };
    if constexpr (std::is_same_v<Value, bool>) {
      expect(given.is_boolean(), "true or false");
    } else if constexpr (std::is_same_v<Value, std::string>) {
      expect(given.is_string(), "a string");
    } else if constexpr (std::is_same_v<Value, double>) {
      expect(given.is_number(), "a number");
    } else {
      expect(given.is_number() && std::abs(given.get<double>()) < 1e18 &&
                 std::trunc(given.get<double>()) == given.get<double>(),
             "a whole number");
    }
    value = given.get<Value>();
  }

  template <typename Value>
  Value get(const char* key, Value fallback) const {
    (*this)(key, fallback);
    return fallback;
  }

  const Json& json;
};

struct Writer {
  template <typename Value>
  void operator()(const char* key, const std::optional<Value>& value) const {
    if (value) {
      json[key] = *value;
    }
  }
  template <typename Value>
  void operator()(const char* key, const Value& value) const {
    json[key] = value;
  }

  Json& json;
};

RopeConfig read_rope(const Reader& top) {
  RopeConfig rope;
  top("rope_theta", rope.rope_theta);
  const char* key = top.has("rope_scaling") && !top.json["rope_scaling"].empty()
                        ? "rope_scaling"
                        : "rope_parameters";
  if (top.has(key)) {
    TESSERA_CHECK(top.json[key].is_object(), "{} must be an object.", key);
    const Reader nested{top.json[key]};
    nested("type", rope.rope_type);
    for_each_field(rope, nested);
    TESSERA_CHECK(nested.get("partial_rotary_factor", 1.0) == 1,
                  "partial_rotary_factor is not supported.");
  }
  if (rope.rope_type == "yarn" || rope.rope_type == "llama3") {
    top("original_max_position_embeddings", rope.original_max_position_embeddings);
  }
  return rope;
}

template <typename Config>
Config read_decoder(const Reader& read, const std::string& activation) {
  for (const char* key : {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
                          "num_attention_heads"}) {
    TESSERA_CHECK(read.has(key), "{} is missing.", key);
  }
  const auto given = read.get("hidden_act", activation);
  TESSERA_CHECK(given == activation || (given == "swish" && activation == "silu"),
                "hidden_act must be \"{}\", not \"{}\".", activation, given);
  Config config;
  config.attention_bias = config.mlp_bias =
      activation == "poly_norm" && read.get("use_bias", false);
  for_each_field(config, read);
  config.rope = read_rope(read);
  return config;
}

Gpt2Config read_gpt2(const Reader& read) {
  TESSERA_CHECK(!read.get("add_cross_attention", false), "add_cross_attention is not supported.");
  Gpt2Config config;
  for_each_field(config, read);
  for (const auto& [alias, field] : kGpt2Aliases) {
    read(alias, config.*field);
  }
  // Our exports have this key, and some have aliases that do not describe their weights.
  if (read.has("rotary_emb_fraction")) {
    for_each_field(config, read);
  }
  return config;
}

ModelConfig parse(const Reader& read) {
  auto type = read.get<std::string>("model_type", read.has("n_embd") ? "gpt2" : "llama");
  std::ranges::transform(type, type.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  TESSERA_CHECK(!read.has("quantization_config"), "quantized models are not supported.");
  TESSERA_CHECK(read.get("is_causal", true), "is_causal must be true.");
  if (type == "llama") {
    return read_decoder<LlamaConfig>(read, "silu");
  }
  if (type == "motif") {
    TESSERA_CHECK(!read.has("num_noise_heads"),
                  "num_noise_heads marks Motif's 12.7B architecture, which is not supported.");
    return read_decoder<MotifConfig>(read, "poly_norm");
  }
  TESSERA_CHECK(type == "gpt2" || type == kRotaryGpt2,
                "model_type \"{}\" is not one of llama, motif, gpt2.", type);
  return read_gpt2(read);
}

std::vector<std::pair<std::string, LlamaConfig>> presets() {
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
  return {{"tiny", {}},
          {"small", sized(4096, 256, 768, 4, 8, 4)},
          {"medium", sized(32000, 768, 2048, 12, 12, 4)},
          {"llama3-1b", sized(128256, 2048, 8192, 16, 32, 8)},
          {"llama3-8b", sized(128256, 4096, 14336, 32, 32, 8)},
          {"llama3-70b", sized(128256, 8192, 28672, 80, 64, 8)},
          {"llama3-405b", sized(128256, 16384, 53248, 126, 128, 8)}};
}

ModelConfig parse_checked(const Json& json, std::string_view source) {
  try {
    auto config = parse({json});
    detail::validate(config);
    return config;
  } catch (const c10::Error& error) {
    fail("{}: {}", source, detail::message_of(error));
  }
}

std::filesystem::path config_file(const std::filesystem::path& source) {
  return is_directory(source) ? source / "config.json" : source;
}

void write_decoder(Json& json, LlamaConfig config) {
  // Both the old and the new spelling, for either version of `transformers`.
  Json rope;
  if (config.rope.rope_type == "yarn") {
    // `transformers` works out a null factor in this way, but refuses one that is absent.
    const auto context = static_cast<double>(config.max_position_embeddings);
    config.rope.factor = config.rope.factor.value_or(
        context / static_cast<double>(config.rope.original_max_position_embeddings.value_or(
                      config.max_position_embeddings)));
  }
  const Writer write_rope{rope};
  for_each_field(config.rope, write_rope);
  json["rope_parameters"] = rope;
  json["rope_theta"] = config.rope.rope_theta;
  json.erase("rope_scaling");
  json.erase("original_max_position_embeddings");
  if (config.rope.rope_type != "default") {
    json["rope_scaling"] = rope;
  }
}

}  // namespace

ModelConfig read_config(const std::filesystem::path& source) {
  if (detail::is_preset(source) || !exists(source)) {
    std::vector<std::string> names;
    for (const auto& [name, config] : presets()) {
      if (source == name) {
        return config;
      }
      names.push_back(name);
    }
    fail("the model \"{}\" is not a folder, a file or a preset ({}).", source.string(),
         fmt::join(names, ", "));
  }
  return parse_checked(detail::read_json(config_file(source)), config_file(source).string());
}

std::string config_json(const ModelConfig& config, const std::filesystem::path& original) {
  Json json = exists(original) && !detail::is_preset(original)
                  ? detail::read_json(config_file(original))
                  : Json::object();
  const Writer write{json};
  const auto name = [&](const char* type, const char* architecture) {
    json["model_type"] = type;
    json["architectures"] = {architecture};
  };
  std::visit([&](auto copy) { for_each_field(copy, write); }, config);
  if (const auto* llama = std::get_if<LlamaConfig>(&config)) {
    name("llama", "LlamaForCausalLM");
    json["hidden_act"] = "silu";
    write_decoder(json, *llama);
  } else if (const auto* motif = std::get_if<MotifConfig>(&config)) {
    name("Motif", "MotifForCausalLM");
    json["hidden_act"] = "poly_norm";
    write_decoder(json, *motif);
  } else {
    const auto& gpt2 = std::get<Gpt2Config>(config);
    const bool is_plain = gpt2.rotary_emb_fraction == 0 && gpt2.n_positions > 0;
    name(is_plain ? "gpt2" : kRotaryGpt2, "GPT2LMHeadModel");
    for (const auto& [alias, field] : kGpt2Aliases) {
      json.erase(alias);
    }
  }
  // Without these, `transformers` takes the dtype of the stored tensors.
  json.erase("dtype");
  json.erase("torch_dtype");
  return json.dump(2) + "\n";
}

}  // namespace tessera::models

namespace tessera::detail {

bool is_preset(const Path& source) {
  return !exists(models::config_file(source)) &&
         std::ranges::any_of(models::presets(),
                             [&](const auto& preset) { return source == preset.first; });
}

bool has_weights(const Path& source) {
  return is_directory(source) && !is_preset(source);
}

models::ModelConfig parse_config(std::string_view text, std::string_view source) {
  return models::parse_checked(parse_json(text, source), source);
}

}  // namespace tessera::detail
