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
  const auto launched = std::string("run -n 2 ./tessera ") + Workspace::kTrain;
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
    const auto rounded = workspace.train(std::string(flags) + " --export exported");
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

TEST_CASE("a TOML file gives the run that its flags give, and the command line overrides it") {
  const Workspace workspace;
  write_file(workspace / "run.toml",
             "\xef\xbb\xbf# With any line ends\rno-shuffle = true\rsteps = 1_000\r\n\n"
             "[optimizer]\r\nlr = 2e-2  # high\r\nweight_decay = 0.5\r\n"
             "lr-schedule = \"linear\"\r\n\r\n[mesh]\r\ntp = 2\r\n");
  assert_same_steps(
      workspace.train("--config run.toml"),
      workspace.train("--no-shuffle --lr 0.02 --weight-decay 0.5 --lr-schedule linear"));
}

}  // namespace
}  // namespace tessera::testing
