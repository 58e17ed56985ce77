#include "cli/program.h"

namespace tessera::testing {
namespace {

void assert_each_refused(const Workspace& workspace,
                         const std::vector<std::pair<std::string, Strings>>& mistakes) {
  for (const auto& [flags, parts] : mistakes) {
    workspace.assert_refused(Workspace::kTrain + flags, parts);
    CHECK_MESSAGE(workspace.metrics().empty(), "steps were taken with ", flags);
  }
}

TEST_CASE("a wrong flag gets one short message before any step") {
  const Workspace workspace;
  workspace.assert_refused("train", {"--data is required"});
  assert_each_refused(workspace, {{"--stepz 3", {"--stepz"}},
                                  {"--tp 0", {"--tp", "at least 1"}},
                                  {"--lr 0,001", {"--lr", "0,001"}},
                                  {"--seed -1", {"--seed", "-1"}},
                                  {"--optimizer lion", {"lion", "adamw"}},
                                  {"--micro-batches 5", {"--micro-batches (5)", "--batch (4)"}},
                                  {"--save-every 2", {"needs --checkpoint"}},
                                  {"--trace trace.json --trace-steps 9", {"--trace-steps (9)"}},
                                  {"--backend nccl --device cpu --tp 2", {"nccl", "cuda"}}});
}

TEST_CASE("a wrong file gets one short message before any step, from any number of ranks") {
  const Workspace workspace;
  write_file(workspace / "accents.txt", "The café opens at nine.");
  assert_each_refused(workspace, {{"--data absent.txt --tp 2", {"absent.txt", "No such file"}},
                                  {"--data accents.txt", {"accents.txt", "token 195", "128"}},
                                  {"--seq 5000", {"text.txt", "needs 5001"}},
                                  {"--model gpt-5", {"gpt-5", "tiny"}},
                                  {"--model text.txt", {"text.txt", "not valid JSON"}},
                                  {"--model . --tp 2", {"model.safetensors"}},
                                  {"--checkpoint text.txt", {"text.txt"}},
                                  {"--export text.txt/out --tp 2", {"rank 0", "text.txt/out"}},
                                  {"--trace absent/trace.json", {"absent/trace.json"}}});
}

TEST_CASE("a bad token is refused before any step in --eval-data, and after a save in --data") {
  const Workspace workspace;
  write_file(workspace / "late.txt", std::string(140, 'a') + "é" + std::string(60, 'a'));
  assert_each_refused(workspace,
                      {{"--eval-data late.txt", {"late.txt", "token 195 at position 140"}}});
  workspace.assert_refused(
      std::string(Workspace::kTrain) + "--data late.txt --no-shuffle --checkpoint saved --tp 2",
      {"late.txt", "token 195"});
  CHECK(workspace.list("saved") == "step-00000002");
}

TEST_CASE("a wrong TOML file gets one short message that names it") {
  const Workspace workspace;
  for (const auto& [text, cause] :
       {std::pair("[mesh]\ntensor_parallel = 2", "unknown key \"mesh.tensor_parallel\""),
        std::pair("lr = \"fast\"", "fast"), std::pair("tp = [1, 2]", "one value"),
        std::pair("lr = 0.1\nweight-decay = 0\n[optimizer]\nlr = 0.2", "twice")}) {
    write_file(workspace / "run.toml", text);
    assert_each_refused(workspace, {{"--config run.toml", {"run.toml", cause}}});
  }
}

}  // namespace
}  // namespace tessera::testing
