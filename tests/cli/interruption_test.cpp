#include <csignal>
#include <random>
#include <thread>

#include "cli/program.h"

namespace tessera::testing {
namespace {

const std::string kSaving = "--checkpoint saved --warmup 5 ";
const std::string kEndless = Workspace::kTrain + kSaving + "--steps 1000000 ";

int64_t last_step(const Workspace& workspace) {
  const auto metrics = workspace.metrics();
  return metrics.empty() ? 0 : metrics.back().at("step").get<int64_t>();
}

/// Finishes the run two steps on. Every step that it ever reported, once or again after losing it,
/// must be that of a run that nothing interrupted.
void assert_ends_as_uninterrupted(const Workspace& workspace) {
  const auto steps =
      fmt::format("--steps {}", std::ranges::max(workspace.metrics().column("step")) + 2);
  workspace.run(Workspace::kTrain + kSaving + steps);
  const auto reported = workspace.metrics();
  const auto uninterrupted = workspace.train("--warmup 5 " + steps);
  Metrics expected;
  for (const auto& line : reported) {
    expected.push_back(uninterrupted.at(line.at("step").get<size_t>() - 1));
  }
  assert_same_steps(reported, expected);
  const auto taken = reported.column("step");
  CHECK(std::set(taken.begin(), taken.end()).size() == uninterrupted.size());
}

TEST_CASE("SIGTERM and Ctrl-C save the step in progress and exit") {
  const Workspace workspace;
  for (const auto& [number, mesh] :
       {std::pair(SIGTERM, "--tp 2"), std::pair(SIGINT, "--dp-shard 2"), std::pair(SIGTERM, "")}) {
    const int64_t start = last_step(workspace);
    Program program(workspace.path, kEndless + mesh);
    program.wait_until([&] { return last_step(workspace) > start; });
    number == SIGINT ? program.signal_group(number) : program.signal(number);
    const auto outcome = program.finish();
    CHECK(outcome.status == 0);
    CHECK(outcome.errors == "");
    CHECK(occurrences(outcome.output, fmt::format("Step {} is saved", last_step(workspace))) == 1);
    CHECK(std::ssize(workspace.metrics()) == last_step(workspace));
  }
  assert_ends_as_uninterrupted(workspace);
}

TEST_CASE("a signal without a checkpoint folder says that nothing was saved") {
  const Workspace workspace;
  Program program(workspace.path, Workspace::kTrain + std::string("--steps 1000000"));
  program.wait_until([&] { return last_step(workspace) > 0; });
  program.signal(SIGINT);
  const auto outcome = program.finish();
  CHECK(outcome.status > 0);
  CHECK(occurrences(outcome.errors, "nothing was saved") == 1);
}

// TESSERA_TEST_KILLS sets how many.
TEST_CASE("a run that is killed at random, and resumed on other meshes, loses nothing") {
  const Workspace workspace;
  const char* const asked = std::getenv("TESSERA_TEST_KILLS");
  const int kills = asked != nullptr ? std::stoi(asked) : 4;
  const Strings meshes{"--tp 2",
                       "--dp-shard 3",
                       "--dp-replicate 2 --micro-batches 2",
                       "--dp-shard 2 --tp 2",
                       "--tp 3",
                       "",
                       "--dp-shard 2 --backend gloo"};
  const auto is_saving = [&] { return workspace.list("saved").starts_with(".unfinished"); };
  std::mt19937 random(std::random_device{}());
  int inside_saves = 0;
  for (int kill = 0; kill < kills; ++kill) {
    const size_t lines = workspace.metrics().size();
    Program program(workspace.path,
                    kEndless + "--save-every 1 --keep 1 " + meshes[kill % meshes.size()]);
    program.wait_until([&] { return workspace.metrics().size() >= lines + 2; });
    // Every other kill aims at a save.
    program.wait_until([&] { return kill % 2 == 1 || is_saving(); });
    std::this_thread::sleep_for(
        std::chrono::microseconds(random() % (kill % 2 == 1 ? 40'000 : 4000)));
    program.signal_group(SIGKILL);
    REQUIRE(program.finish().status == -SIGKILL);
    inside_saves += is_saving() ? 1 : 0;
  }
  MESSAGE(inside_saves, " of ", kills, " kills fell inside a save, in ", last_step(workspace),
          " steps");
  // A kill may cost the steps whose saves had not finished, but no run may start over.
  const auto steps = workspace.metrics().column("step");
  CHECK(std::ranges::adjacent_find(
            steps, [](double step, double next) { return next < step - 1; }) == steps.end());
  assert_ends_as_uninterrupted(workspace);
  CHECK_FALSE(is_saving());
}

TEST_CASE("the trainer keeps the last checkpoints, and never passes over a damaged one") {
  const Workspace workspace;
  const auto command = Workspace::kTrain + kSaving + "--save-every 2 --keep 2 ";
  workspace.run(command + "--steps 7");
  CHECK(workspace.list("saved") == "step-00000006 step-00000007");

  const auto file = workspace / "saved/step-00000007/rank-00000.safetensors";
  auto bytes = read_file(file);
  bytes.back() ^= 1;
  write_file(file, bytes);
  workspace.assert_refused(command + "--steps 8 --tp 2", {"damaged", file.filename()});
  CHECK(last_step(workspace) == 7);

  remove_all(file.parent_path());
  const auto output = workspace.run(command + "--steps 8 --lr 0.5");
  CHECK(occurrences(output, "Resumed after step 6") == 1);
  CHECK(occurrences(output, "--lr was 0.001, and is now 0.5") == 1);
}

TEST_CASE("a resumed run keeps its trace and its preset, and notes what has changed") {
  const Workspace workspace;
  const auto command =
      std::string(Workspace::kTrain) + "--model tiny --checkpoint tiny --trace trace.json ";
  workspace.run(command);
  const auto trace = read_file(workspace / "trace.json");
  fs::copy_file(workspace / "text.txt", workspace / "other.txt");
  const auto output = workspace.run(command + "--steps 3 --data other.txt --export tiny");
  CHECK(occurrences(output, R"(--data was "text.txt", and is now "other.txt")") == 1);
  CHECK(occurrences(output, "past --steps (3)") == 1);
  CHECK(read_file(workspace / "trace.json") == trace);
  CHECK(exists(workspace / "tiny/config.json"));
}

TEST_CASE("a loss that is not finite stops all ranks, and the saved weights are unharmed") {
  const Workspace workspace;
  auto model = models::build(models::read_config(workspace.path));
  model->named_parameters()["model.embed_tokens.weight"].detach()['!'].fill_(INFINITY);
  models::export_model(*model, World::from_environment(), workspace / "model");
  // Only the last sequence of step 3, which one rank alone takes, has that token.
  auto text = read_file(workspace / "text.txt");
  text[11 * 16 + 5] = '!';
  write_file(workspace / "text.txt", text);

  const auto command = Workspace::kTrain + kSaving + "--model model --no-shuffle --save-every 1 ";
  workspace.assert_refused(command + "--dp-shard 2 --export exported", {"step 3", "not finite"});
  CHECK(last_step(workspace) == 2);
  CHECK(workspace.list("saved") == "step-00000001 step-00000002");
  CHECK(workspace.list("exported") == "");

  text[11 * 16 + 5] = '.';
  write_file(workspace / "text.txt", text);
  workspace.run(command);
  CHECK(workspace.metrics().column("step") == std::vector<double>{1, 2, 3, 4});
}

}  // namespace
}  // namespace tessera::testing
