#include "cli/program.h"

namespace tessera::testing {
namespace {

/// The run must succeed. Returns its notes.
std::string notes_of(const Workspace& workspace, const std::string& command) {
  const auto outcome = Program(workspace.path, command).finish();
  REQUIRE_MESSAGE(outcome.status == 0, outcome.errors);
  return outcome.errors;
}

TEST_CASE("the trainer keeps the last checkpoints, and never passes over a damaged one") {
  const Workspace workspace;
  const auto command = [](const std::string& flags) {
    return Workspace::command("--checkpoint saved --save-every 2 --keep 2 " + flags);
  };
  workspace.run(command("--steps 7"));
  CHECK(workspace.list("saved") == "step-00000006 step-00000007");

  const auto file = workspace / "saved/step-00000007/rank-00000.safetensors";
  auto bytes = read_file(file);
  bytes.back() ^= 1;
  write_file(file, bytes);
  workspace.assert_refused(command("--steps 8 --tp 2"), {"damaged", file.filename()});
  CHECK(workspace.last_step() == 7);

  remove_all(file.parent_path());
  CHECK(notes_of(workspace, command("--steps 8 --lr 0.5")) ==
        "Note: --lr was 0.001, and is now 0.5.\n");
}

TEST_CASE("flags that a resuming command leaves out are those of the checkpoint") {
  const Workspace workspace;
  const std::string flags = "--lr 0.03 --no-shuffle --seed 5 --dtype bf16 --batch 3 --seq 8 ";
  const auto uninterrupted = workspace.train(flags + "--steps 5");
  workspace.train(flags + "--steps 5 --checkpoint saved --save-every 1 --keep 0");
  remove_all(workspace / "saved/step-00000004");
  remove_all(workspace / "saved/step-00000005");
  workspace.run(
      "train --model config.json --data text.txt --metrics metrics.jsonl --checkpoint saved "
      "--save-every 1");
  assert_same_steps(workspace.metrics(), uninterrupted);
  CHECK(occurrences(workspace.list("saved"), "step-") == 5);
}

TEST_CASE("replicas that share their update save and load as any mesh does") {
  const Workspace workspace;
  const std::string flags = "--model small --seq 8 ";
  const auto uninterrupted = workspace.train(flags);
  workspace.train(flags + "--dp-replicate 2 --checkpoint saved --save-every 1 --keep 0");
  remove_all(workspace / "saved/step-00000004");
  remove_all(workspace / "saved/step-00000003");
  workspace.run(Workspace::command(flags + "--dp-shard 2 --checkpoint saved --save-every 1"));
  remove_all(workspace / "saved/step-00000004");
  workspace.run(Workspace::command(flags + "--dp-replicate 3 --checkpoint saved"));
  assert_same_steps(workspace.metrics(), uninterrupted);
}

TEST_CASE("a run goes on only with its own model, and with other data only if that is meant") {
  const Workspace workspace;
  const auto command = [](const std::string& flags) {
    return Workspace::command("--checkpoint saved --no-shuffle --lr 0 " + flags);
  };
  workspace.run(Workspace::command("--steps 0 --export base"));
  workspace.run(Workspace::command("--steps 0 --export other --seed 1"));
  workspace.run(command("--model base --steps 2 --trace trace.json"));
  const auto config = read_file(workspace / "base/config.json");
  const auto trace = read_file(workspace / "trace.json");

  workspace.assert_refused(command("--model other"), {"another model", "other weights", "base"});
  auto changed = nlohmann::json::parse(config);
  changed["rms_norm_eps"] = 0.5;
  write_file(workspace / "base/config.json", changed.dump());
  workspace.assert_refused(command("--model base"),
                           {"not the model that it was", "rms_norm_eps was 1e-06, and is now 0.5"});
  write_file(workspace / "base/config.json", config);
  workspace.assert_refused(command("--model base --seq 8"), {"--seq was 16", "--allow-new-data"});
  workspace.assert_refused(command("--model base --steps 1"), {"step 2", "past --steps (1)"});
  workspace.assert_refused(Workspace::command("--model base --checkpoint saved/step-00000002"),
                           {"is one step"});
  workspace.assert_refused(command("--model base --optimizer sgd"), {"--optimizer was adamw"});
  workspace.assert_refused(command("--model base/model.safetensors"), {"its folder: --model base"});
  workspace.assert_refused(Workspace::command("--model saved"), {"Export it first"});
  create_directory(workspace / "kept");
  fs::copy(workspace / "saved/step-00000002", workspace / "kept/best");
  workspace.assert_refused(Workspace::command("--model base --checkpoint kept"),
                           {"kept/best", "kept/step-00000002"});

  // Names do not matter.
  rename(workspace / "base", workspace / "moved");
  copy_file(workspace / "text.txt", workspace / "copy.txt");
  CHECK(
      notes_of(workspace, command("--model moved --data copy.txt --steps 3 --trace trace.json")) ==
      "Note: the --trace-steps have passed, so no trace is written.\n");
  CHECK(read_file(workspace / "trace.json") == trace);

  // Only the first batch of the new data has no token outside the vocabulary.
  write_file(workspace / "text.txt", std::string(4 * 16 + 1, 'a') + fmt::format("{:é<200}", ""));
  workspace.assert_refused(command("--model moved"), {"text.txt", "--allow-new-data"});
  CHECK(occurrences(notes_of(workspace, command("--model moved --allow-new-data")), "its start") ==
        1);
}

TEST_CASE("ranks whose processors round differently can save") {
  const Workspace workspace;
  create_symlink(fs::path(TESSERA_BIN_DIR) / "tessera", workspace / "tessera");
  write_file(workspace / "rank",
             "[ $RANK = 0 ] || export ATEN_CPU_CAPABILITY=default\nexec ./tessera \"$@\"");
  workspace.run("run -n 2 sh rank " + Workspace::command("--dp-replicate 2 --checkpoint saved"));
  CHECK(workspace.list("saved") == "step-00000004");
}

TEST_CASE("a run that was saved in format version 1 goes on, and keeps that checkpoint") {
  const Workspace workspace;
  fs::copy(TESSERA_SOURCE_DIR "/tests/fixtures/run-v1", workspace / "saved",
           fs::copy_options::recursive);
  // The release that saved it reported this loss.
  CHECK(workspace.train("--checkpoint saved --steps 2 --eval-data text.txt --eval-batches 1")
            .column("eval_loss")
            .at(0) == doctest::Approx(4.766974));
  CHECK(workspace.train("--checkpoint saved --keep 1").column("lr") == std::vector{0.1, 0.1});
  CHECK(workspace.list("saved") == "step-00000002 step-00000004");
}

}  // namespace
}  // namespace tessera::testing
