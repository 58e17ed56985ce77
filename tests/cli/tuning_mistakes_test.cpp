#include "cli/program.h"

namespace tessera::testing {
namespace {

TEST_CASE("text in brackets stays text, in prompts, paths and configs") {
  const Workspace workspace;
  const Strings prompts{"[INST]hi[/INST]", "[a,b]", "[]", "[[aa]]", "{}", "%%"};
  std::istringstream lines(workspace.run(
      fmt::format("generate --model config.json --max-tokens 1 --json --prompt={} --prompt {}",
                  prompts[0], fmt::join(std::span(prompts).subspan(1), " --prompt "))));
  for (const auto& prompt : prompts) {
    std::string line;
    REQUIRE(std::getline(lines, line).good());
    const auto ids = nlohmann::json::parse(line)["prompt_ids"].get<std::vector<int>>();
    CHECK(std::string(ids.begin(), ids.end()) == prompt);
  }
  copy(workspace / "text.txt", workspace / "[x,y]");
  rename(workspace / "config.json", workspace / "[[mm]]");
  write_file(workspace / "flags.toml", "data = ['[x,y]']\nmodel = '[[mm]]'\n");
  CHECK(workspace.run("eval --model [[mm]] --data [x,y]") ==
        workspace.run("eval --config flags.toml"));
}

TEST_CASE("the default lengths fit a model of few positions") {
  const Workspace workspace;
  write_file(workspace / "config.json",
             models::config_json(models::Gpt2Config{
                 .vocab_size = 128, .n_embd = 8, .n_layer = 1, .n_head = 2, .n_positions = 16}));
  const std::string eval = "eval --model config.json --data text.txt";
  CHECK(workspace.run(eval) == workspace.run(eval + " --seq 16"));
  const std::string generate = "generate --model config.json --prompt abc --json";
  CHECK(nlohmann::json::parse(workspace.run(generate))["ids"].size() == 14);
  workspace.assert_refused(generate + " --max-tokens 15", {"--max-tokens is 15", "room for 14"});
}

TEST_CASE("a folder's skipped files are named, and so is a folder of adapters given as the model") {
  const Workspace workspace;
  create_directory(workspace / "data");
  copy(workspace / "text.txt", workspace / "data");
  write_file(workspace / "data/more.json", "{}");
  const auto outcome = Program(workspace.path, "eval --model config.json --data data").finish();
  CHECK(outcome.status == 0);
  CHECK(occurrences(outcome.errors, "skipping more.json in data") == 1);
  write_file(workspace / "data/adapter_config.json", "{}");
  workspace.assert_refused("eval --model data --data text.txt", {"--adapter data"});
}

TEST_CASE("a pattern takes a range of layers, and one that matches nothing says what would") {
  auto config = tiny_llama();
  config.num_hidden_layers = 13;
  config.tie_word_embeddings = true;
  auto model = models::llama(config);
  freeze(*model, {"layers.[2-11]"});
  const auto parameters = model->named_parameters();
  for (int layer = 0; layer < 13; ++layer) {
    CHECK(parameters[fmt::format("model.layers.{}.mlp.up_proj.weight", layer)].requires_grad() ==
          (layer < 2 || layer > 11));
  }
  assert_throws([&] { freeze(*model, {"lm_head"}); }, {"tied to model.embed_tokens.weight"});
  assert_throws([&] { add_lora(*model, {"query"}); }, {"--lora-targets", "gate_proj, k_proj"});
}

}  // namespace
}  // namespace tessera::testing
