#include <tessera/runtime/job/rank_variables.h>

#include "cli/program.h"

namespace tessera::testing {
namespace {

TEST_CASE("flags for the mesh, memory and machine leave the numbers as they are") {
  const Workspace workspace;
  const auto alone = workspace.train();
  for (const char* flags :
       {"--tp 2 --recompute gather --backend gloo --threads 1 --timeout 100",
        "--tp 3 --no-sequence-parallel --recompute block --backend shm --device cpu",
        "--dp-replicate 2 --dp-shard 2 --no-reshard-after-forward --micro-batches 3"}) {
    INFO(std::string(flags));
    assert_same_steps(workspace.train(flags), alone);
  }
  const auto reseeded = workspace.train("--seed 1");
  CHECK(reseeded.column("loss")[0] != alone.column("loss")[0]);
}

TEST_CASE("under a launcher the trainer is one rank of its mesh") {
  const Workspace workspace;
  create_symlink(fs::path(TESSERA_BIN_DIR) / "tessera", workspace / "tessera");
  const auto launched = "run -n 2 ./tessera " + Workspace::command();
  const auto output = workspace.run(launched + "--tp 2");
  CHECK(occurrences(output, "tp=2") == 1);
  CHECK(workspace.metrics().column("step") == std::vector<double>{1, 2, 3, 4});
  workspace.assert_refused(launched + "--tp 3", {"rank ", "3", "2"});
}

TEST_CASE("muon and its QK-clip give the same steps on any mesh") {
  const Workspace workspace;
  const auto unclipped = workspace.train("--optimizer muon --qk-clip 0");
  const auto clipped = workspace.train("--optimizer muon --qk-clip 0.5");
  CHECK(clipped.column("loss")[0] == doctest::Approx(unclipped.column("loss")[0]));
  CHECK(clipped.column("loss")[1] != doctest::Approx(unclipped.column("loss")[1]).epsilon(1e-3));
  assert_same_steps(workspace.train("--optimizer muon --qk-clip 0.5 --dp-shard 2 --tp 2"), clipped);
}

TEST_CASE("bf16 and fp16 stay close to fp32, and their master weights stay fp32") {
  const Workspace workspace;
  const auto exact = workspace.train();
  for (const auto& [flags, tolerance] :
       {std::pair("--dtype bf16 --tp 2", 3e-2), std::pair("--dtype fp16 --dp-shard 2", 4e-3)}) {
    const auto rounded = workspace.train(std::string(flags) + " --export exported --overwrite");
    assert_same_steps(rounded, exact, tolerance);
    const auto norms = [](const Metrics& run) { return torch::tensor(run.column("grad_norm")); };
    CHECK_FALSE(norms(rounded).allclose(norms(exact), 1e-5));
    const auto weights = read_file(workspace / "exported/model.safetensors");
    CHECK(occurrences(weights, "\"F32\"") == occurrences(weights, "\"dtype\""));
  }
}

TEST_CASE("held-out evaluation reports its own data's loss, and leaves training alone") {
  const Workspace workspace;
  // Five sequences, so that the second batch has fewer rows than there are ranks.
  const auto held_out = read_file(workspace / "config.json").substr(0, 5 * 16 + 1);
  write_file(workspace / "held-out.txt", held_out);
  const auto evaluated =
      workspace.train("--eval-data held-out.txt --eval-every 3 --dp-shard 2 --export exported");
  assert_same_steps(evaluated, workspace.train());
  CHECK(evaluated.column("eval_loss").size() == 2);
  CHECK(evaluated[2].contains("eval_loss"));

  auto model = models::build(models::read_config(workspace / "exported"));
  models::load_weights(*model, workspace / "exported");
  model->eval();
  const auto tokens = read_tokens(workspace / "held-out.txt");
  const auto logits = model(tokens.narrow(0, 0, 80).view({5, 16})).flatten(0, 1);
  CHECK(evaluated.column("eval_loss").back() ==
        doctest::Approx(F::cross_entropy(logits, tokens.narrow(0, 1, 80)).item<double>()));
}

TEST_CASE("evaluation covers every token of every file, and needs no step") {
  const Workspace workspace;
  const auto text = read_file(workspace / "text.txt");
  write_file(workspace / "short.txt", "The end.");
  const auto output = workspace.run(Workspace::command(
      "--steps 0 --eval-data text.txt --eval-data short.txt --batch 3 --export exported"));
  auto model = models::build(models::read_config(workspace / "exported"));
  models::load_weights(*model, workspace / "exported");
  model->eval();
  double total = 0;
  for (const char* name : {"text.txt", "short.txt"}) {
    const auto tokens = read_tokens(workspace / name);
    for (int64_t start = 0; start + 1 < tokens.size(0); start += 16) {
      const auto row = tokens.slice(0, start, start + 17);
      const auto logits = model(row.slice(0, 0, -1).unsqueeze(0))[0];
      total += F::cross_entropy(logits, row.slice(0, 1)).item<double>() *
               static_cast<double>(row.size(0) - 1);
    }
  }
  const double expected = total / static_cast<double>(text.size() - 1 + 7);
  CHECK(workspace.metrics().column("eval_loss").at(0) == doctest::Approx(expected));
  CHECK(occurrences(output, "eval loss") == 1);
}

TEST_CASE("the default rate suits the weights, and is printed") {
  const Workspace workspace;
  CHECK(workspace.train("--export exported").column("lr").at(0) == 1e-3);
  CHECK(occurrences(workspace.run(Workspace::command("--model exported")), "lr 2e-05") == 1);
  CHECK(workspace.metrics().column("lr").back() == 2e-5);
}

TEST_CASE("with no --model the preset is trained, though a folder has its name") {
  const Workspace workspace;
  const std::string command =
      "train --data text.txt --seq 16 --batch 2 --steps 1 --metrics metrics.jsonl ";
  workspace.run(command + "--export tiny --lr 1e-2 --lr 0.01 --trace trace.json");
  CHECK(occurrences(workspace.run(command + "--export out"), "new weights for the preset tiny") ==
        1);
  CHECK(occurrences(workspace.run(command + "--model tiny"), "weights of the folder tiny") == 1);
  const auto losses = workspace.metrics().column("loss");
  CHECK(losses.at(1) == losses.at(0));
  CHECK(losses.at(2) < losses.at(0));
  CHECK(read_file(workspace / "out/config.json") == read_file(workspace / "tiny/config.json"));
}

TEST_CASE("a TOML file gives the run that its flags give, and the command line overrides it") {
  const Workspace workspace;
  // The first file has the first five sequences, and the second has the rest.
  const auto text = read_file(workspace / "text.txt");
  write_file(workspace / "first.txt", text.substr(0, 5 * 16 + 1));
  write_file(workspace / "second.txt", text.substr(5 * 16));
  write_file(workspace / "run.toml",
             "\xef\xbb\xbf# As Windows saves it\r\nno-shuffle = true\r\nsteps = 1_000\r\n"
             "data = [\r\n  'first.txt', # and\r\n  '~/second.txt',\r\n]\r\n"
             "[optimizer]\r\nlr = 2e-2  # high\r\nweight_decay = 0.5\r\n"
             "lr-schedule = \"linear\"\r\n\r\n[mesh]\r\nhetero-configs = [[1], [1]]\r\n"
             "pipeline-batches = '[3, 1]'\r\n");
  const auto expected =
      workspace.train("--no-shuffle --lr 0.02 --weight-decay 0.5 --lr-schedule linear");
  const std::string home = detail::environment_variable("HOME");
  setenv("HOME", workspace.path.c_str(), /*replace=*/1);
  workspace.run("train --config run.toml --model config.json --seq 16 --steps 4 --metrics ~/own");
  setenv("HOME", home.c_str(), /*replace=*/1);
  assert_same_steps(Metrics::read(workspace / "own"), expected);
}

}  // namespace
}  // namespace tessera::testing
