#include <tessera/runtime/io/json.h>
#include <tessera/training/explain/proposal.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

/// The smallest Llama config, with `changes` as a JSON object's members.
models::ModelConfig config_with(const std::string& changes) {
  auto json = nlohmann::json::parse(R"({"vocab_size": 10, "hidden_size": 24,
      "intermediate_size": 5, "num_hidden_layers": 1, "num_attention_heads": 4})");
  json.update(nlohmann::json::parse("{" + changes + "}"));
  const TemporaryFolder folder;
  write_file(folder / "config.json", json.dump());
  return models::read_config(folder.path);
}

models::LlamaConfig llama_with(const std::string& changes) {
  return *config_with(changes).as<models::LlamaConfig>();
}

TEST_CASE("absent and null keys of a config take their defaults, and unknown keys are ignored") {
  const auto config = llama_with(R"("head_dim": null, "num_key_value_heads": null,
      "rope_scaling": null, "eos_token_id": [1, 2], "novel": {"key": []}, "vocab_size": 10.0)");
  CHECK(config.vocab_size == 10);
  CHECK(config.head_size() == 6);
  CHECK(config.kv_heads() == 4);
  CHECK(config.rms_norm_eps == 1e-6);
  CHECK(config.max_position_embeddings == 2048);
  CHECK(config.rope.rope_theta == 10000);
  CHECK(config.rope.rope_type == "default");
  CHECK_FALSE((config.tie_word_embeddings || config.attention_bias || config.mlp_bias));
}

TEST_CASE("RoPE settings follow the precedence of transformers") {
  const auto rope = [](const char* changes) {
    const auto found = llama_with(changes).rope;
    return fmt::format("{} {} {}", found.rope_type, found.rope_theta, found.factor.value_or(0));
  };
  CHECK(rope(R"("rope_theta": 5)") == "default 5 0");
  CHECK(rope(R"("rope_parameters": {"rope_theta": 7}, "dtype": "bfloat16")") == "default 7 0");
  CHECK(rope(R"("rope_theta": 5, "rope_parameters": {"rope_theta": 7})") == "default 7 0");
  CHECK(rope(R"("rope_theta": 5, "rope_scaling": {"type": "linear", "factor": 2})") ==
        "linear 5 2");
  CHECK(rope(R"("rope_scaling": {"type": "linear", "rope_type": "yarn"})") == "yarn 10000 0");
  CHECK(rope(R"("rope_scaling": {}, "rope_parameters": {"rope_theta": 7})") == "default 7 0");
  CHECK(rope(R"("rope_scaling": {"type": "dynamic", "factor": 2},
                "rope_parameters": {"rope_type": "linear", "factor": 3})") == "dynamic 10000 2");
}

TEST_CASE("keys with two spellings follow the precedence of transformers") {
  const auto gpt2 = [](const std::string& changes) {
    const auto found = *config_with(R"("model_type": "gpt2", )" + changes).as<models::Gpt2Config>();
    return fmt::format("{} {} {} {}", found.n_embd, found.n_layer, found.n_head, found.n_positions);
  };
  CHECK(gpt2(R"("n_head": 2, "max_position_embeddings": 9)") == "24 1 4 9");
  CHECK(llama_with(R"("original_max_position_embeddings": 64, "rope_scaling": {"type": "yarn",
      "original_max_position_embeddings": 32})")
            .rope.original_max_position_embeddings == 64);
}

TEST_CASE("a written GPT-2 config cannot be misread by transformers") {
  const TemporaryFolder folder;
  write_file(folder / "config.json", R"({"num_attention_heads": 3})");
  const auto written = [&](double fraction) {
    return nlohmann::json::parse(
        models::config_json(models::Gpt2Config{.rotary_emb_fraction = fraction}, folder.path));
  };
  CHECK_FALSE(written(0).contains("num_attention_heads"));
  CHECK(written(0)["model_type"] == "gpt2");
  CHECK(written(0.5)["model_type"] == "rotary_gpt2");
}

TEST_CASE("a written YaRN config has the factor that was implied") {
  const auto written = nlohmann::json::parse(models::config_json(config_with(
      R"("rope_scaling": {"type": "yarn", "factor": null, "original_max_position_embeddings": 512})")));
  CHECK(written["rope_parameters"]["factor"] == 2048 / 512);
}

TEST_CASE("a file of devices may have no key that would be ignored") {
  const TemporaryFolder folder;
  write_file(folder / "devices.json", R"({"devices": [{"speed": 1, "memory_gb": 8, "count": 4}]})");
  assert_throws([&] { detail::read_cluster(folder / "devices.json"); }, {"unknown key \"count\""});
}

TEST_CASE("a config that cannot work is refused with its file and key") {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {R"("vocab_size": null)", "vocab_size is missing"},
      {R"("vocab_size": "10")", "vocab_size must be a whole number, not \"10\""},
      {R"("vocab_size": 10.5)", "vocab_size must be a whole number"},
      {R"("vocab_size": 1e30)", "vocab_size must be a whole number"},
      {R"("vocab_size": 268435457)", "vocab_size must be between 1 and 268435456"},
      {R"("num_hidden_layers": 10001)", "num_hidden_layers must be between 1 and 10000"},
      {R"("num_attention_heads": 0)", "num_attention_heads must be between"},
      {R"("num_key_value_heads": 3)", "must be a multiple of num_key_value_heads (3)"},
      {R"("head_dim": 5)", "head_dim (5)"},
      {R"("pad_token_id": 10)", "pad_token_id must be between -10 and 9"},
      {R"("mlp_bias": 1)", "mlp_bias must be true or false"},
      {R"("rms_norm_eps": "1e-5")", "rms_norm_eps must be a number"},
      {R"("attention_dropout": 1.5)", "attention_dropout must be between 0 and 1"},
      {R"("hidden_act": "prelu")", "hidden_act \"prelu\" is not one of"},
      {R"("rope_theta": 0)", "rope_theta must be positive"},
      {R"("rope_scaling": 2)", "rope_scaling must be an object"},
      {R"("rope_scaling": {"type": "spiral"})", "rope_type \"spiral\" is not one of"},
      {R"("rope_scaling": {"type": "longrope"})", "short_factor and long_factor"},
      {R"("model_type": "gemma3_text", "use_bidirectional_attention": true)",
       "use_bidirectional_attention"},
      {R"("model_type": "qwen2", "num_key_value_heads": 2, "layer_types": ["linear_attention"])",
       "layer_types"},
      {R"("rope_scaling": {"type": "linear"})", "needs a factor"},
      {R"("rope_scaling": {"type": "llama3", "factor": 8})", "low_freq_factor"},
      {R"("rope_scaling": {"type": "yarn", "beta_fast": -1})", "beta_fast must be positive"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("quantization_config": {"bits": 4})", "quantized"},
      {R"("model_type": "mamba")", "\"mamba\" is not one of llama, Motif, gpt2"},
      {R"("model_type": "Motif", "num_noise_heads": 2)", "num_noise_heads"},
      {R"("model_type": "Motif", "num_key_value_heads": 1)", "differential pair"},
      {R"("is_causal": false)", "is_causal is false"},
      {R"("model_type": "gpt2", "num_attention_heads": 5)",
       "n_embd (24) must be a multiple of n_head (5)"},
      {R"("model_type": "gpt2", "activation_function": "xielu")", "activation_function"},
      {R"("model_type": "gpt2", "add_cross_attention": true)", "add_cross_attention"}};
  for (const auto& [changes, cause] : mistakes) {
    assert_throws([&] { config_with(changes); }, {"config.json: ", cause});
  }
  assert_throws([] { models::read_config("tinny"); }, {"\"tinny\"", "tiny, small"});
}

TEST_CASE("a written config reads back, and keeps the keys that we do not use") {
  const TemporaryFolder folder;
  write_file(folder / "config.json",
             R"({"bos_token_id": 3, "torch_dtype": "bfloat16", "rope_scaling": {"type": "old"}})");
  for (
      const char* changes :
      {R"("rope_theta": 5, "pad_token_id": -1, "head_dim": 8, "mlp_bias": true)",
       R"("rope_scaling": {"type": "yarn", "factor": 2, "truncate": false})",
       R"("model_type": "Motif", "use_bias": true, "attn_rms_norm_eps": 0.5)",
       R"("model_type": "gpt2", "n_inner": 7, "num_attention_heads": 3, "rotary_emb_fraction": 0.5)"}) {
    const auto config = config_with(changes);
    write_file(folder / "written.json", models::config_json(config, folder.path));
    CHECK(models::config_json(models::read_config(folder / "written.json")) ==
          models::config_json(config));
    const auto written = detail::read_json(folder / "written.json");
    CHECK(written.value("bos_token_id", 0) == 3);
    CHECK_FALSE(written.contains("torch_dtype"));
  }
}

}  // namespace
}  // namespace tessera::testing
