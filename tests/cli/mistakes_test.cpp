#include "cli/program.h"
#include "support/formats.h"

namespace tessera::testing {
namespace {

void assert_each_refused(const Workspace& workspace,
                         const std::vector<std::pair<std::string, Strings>>& mistakes) {
  for (const auto& [flags, parts] : mistakes) {
    workspace.assert_refused(Workspace::command(flags), parts);
    CHECK_MESSAGE(workspace.metrics().empty(), "steps were taken with ", flags);
  }
}

TEST_CASE("a wrong flag gets one short message before any step") {
  const Workspace workspace;
  workspace.assert_refused("train", {"--data is required"});
  assert_each_refused(workspace,
                      {{"--stepz 3", {"--stepz"}},
                       {"--tp 0", {"--tp", "at least 1"}},
                       {"--lr 0,001", {"--lr", "0,001"}},
                       {"--seed -1", {"--seed", "-1"}},
                       {"--lr 0.1 --lr 0.2", {"--lr is given twice", "0.1", "0.2"}},
                       {"--model llama3-405b", {"406 billion", "GB", "--dp-shard"}},
                       {"--batch 1000000000000", {"GB", "--batch"}},
                       {"--optimizer lion", {"lion", "adamw"}},
                       {"--micro-batches 5", {"--micro-batches (5)", "--batch (4)"}},
                       {"--save-every 2", {"needs --checkpoint"}},
                       {"--export --overwrite", {"--export needs a path"}},
                       {"--checkpoint= --no-shuffle", {"--checkpoint needs a path"}},
                       {"--steps 0 --checkpoint typo --export out", {"typo has no checkpoint"}},
                       {"--trace trace.json --trace-steps 9", {"--trace-steps (9)"}},
                       {"--backend nccl --device cpu --tp 2", {"nccl", "cuda"}}});
}

TEST_CASE("a wrong file gets one short message before any step, from any number of ranks") {
  const Workspace workspace;
  write_file(workspace / "accents.txt", "The café opens at nine.");
  write_file(workspace / "padding.npy", npy_of(std::vector<int64_t>(200, -100)));
  write_file(workspace / "unsigned.npy", npy_of(std::vector<int64_t>(200, -100), "<u2"));
  write_file(workspace / "chats.jsonl", R"({"text": "A record."})");
  assert_each_refused(workspace,
                      {{"--data absent.txt --data text.txt --tp 2", {"absent.txt", "No such file"}},
                       {"--data accents.txt", {"accents.txt", "token 195", "128"}},
                       {"--data padding.npy", {"padding.npy", "no token is a target"}},
                       {"--eval-data padding.npy", {"padding.npy", "no token is a target"}},
                       {"--data unsigned.npy", {"65436", "padding -100"}},
                       {"--data chats.jsonl", {"chats.jsonl", "--tokenizer"}},
                       {"--seq 5000", {"text.txt", "needs 5001"}},
                       {"--model gpt-5", {"gpt-5", "tiny"}},
                       {"--model text.txt", {"text.txt", "not valid JSON"}},
                       {"--model . --tp 2", {"model.safetensors"}},
                       {"--checkpoint text.txt", {"text.txt"}},
                       {"--export text.txt/out --tp 2", {"text.txt/out"}},
                       {"--trace absent/trace.json", {"absent/trace.json"}}});
}

TEST_CASE("a bad token is refused before any step in --eval-data, and after a save in --data") {
  const Workspace workspace;
  write_file(workspace / "late.txt", std::string(140, 'a') + "é" + std::string(60, 'a'));
  assert_each_refused(workspace,
                      {{"--eval-data late.txt", {"late.txt", "token 195 at position 140"}}});
  workspace.assert_refused(
      Workspace::command("--data late.txt --no-shuffle --checkpoint saved --tp 2"),
      {"late.txt", "token 195"});
  CHECK(workspace.list("saved") == "step-00000002");
}

TEST_CASE("ranks with other weights, another config or other data do not train together") {
  const Workspace workspace;
  create_symlink(fs::path(TESSERA_BIN_DIR) / "tessera", workspace / "tessera");
  write_file(workspace / "in-own-folder", "cd host$RANK && exec ../tessera \"$@\"");
  for (const int host : {0, 1}) {
    const auto folder = workspace / fmt::format("host{}", host);
    auto config = tiny_llama();
    config.vocab_size = 128;
    manual_seed(host);
    models::export_model(*models::build(config), World::from_environment(), folder / "model");
    config.rope.rope_theta += host;
    write_file(folder / "config.json", models::config_json(config));
    write_file(folder / "text.txt", std::string(100, 'a') + std::to_string(host));
  }
  const auto refused = [&](const std::string& flags, const char* cause) {
    workspace.assert_refused("run -n 2 sh in-own-folder " + Workspace::command("--tp 2 " + flags),
                             {"rank 0", "rank 1", cause});
  };
  refused("--model model --data ../text.txt", "differ in the model's weights.");
  refused("", "differ in the model's config and --data.");
}

TEST_CASE("a wrong TOML file gets one short message that names it") {
  const Workspace workspace;
  const auto dotted = [](size_t depth) {
    return fmt::format("[{}]\nlr = 1", fmt::join(Strings(depth, "a"), "."));
  };
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"[mesh]\ntensor_parallel = 2", "unknown key \"mesh.tensor_parallel\""},
           {"lr = \"fast\"", "not \"fast\""},
           {"lr = true", "must be a number, not true"},
           {"checkpoint = false", "must be a string"},
           {"export = ''", "the path is empty"},
           {"export = '$HOME/out'", "not expanded"},
           {"tp = [1, 2]", "one value"},
           {"lr = 0.1\nweight-decay = 0\n[optimizer]\nlr = 0.2", "twice"},
           {"tp = 1\n[=]", "line 2 is not valid TOML"},
           {"model = 'caf\xE9'", "UTF-8"},
           {dotted(8000), "deeper than 16"},
           {dotted(400'000), "8192 dots"}}) {
    write_file(workspace / "run.toml", text);
    assert_each_refused(workspace, {{"--config run.toml", {"run.toml", cause}}});
  }
}

}  // namespace
}  // namespace tessera::testing
