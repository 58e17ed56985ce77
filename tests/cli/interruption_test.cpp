#include <csignal>
#include <random>
#include <thread>

#include <sys/resource.h>

#include "cli/program.h"

namespace tessera::testing {
namespace {

std::string saving(const std::string& flags) {
  return Workspace::command("--checkpoint saved --warmup 5 " + flags);
}

std::string endless(const std::string& flags = "") {
  return saving("--steps 1000000 " + flags);
}

/// Finishes the run two steps on. Its metrics must be those of a run that nothing interrupted.
void assert_ends_as_uninterrupted(const Workspace& workspace) {
  const auto steps = fmt::format("--steps {}", workspace.last_step() + 2);
  workspace.run(saving(steps));
  const auto reported = workspace.metrics();
  assert_same_steps(reported, workspace.train("--warmup 5 " + steps));
}

/// The program must fail with one error that has `cause`, and have saved every step that it took.
void assert_saves_and_stops(const Workspace& workspace, Program& program,
                            const std::string& cause) {
  const auto outcome = program.finish();
  INFO(outcome.errors);
  CHECK(outcome.status > 0);
  CHECK(occurrences(outcome.errors, "error: ") == 1);
  CHECK(occurrences(outcome.errors, cause) == 1);
  CHECK(occurrences(outcome.errors, fmt::format("Step {} is saved", workspace.last_step())) == 1);
  CHECK(exists(workspace / fmt::format("saved/step-{:08}", workspace.last_step())));
}

TEST_CASE("a signal, a closed pipe and changed data each save the step in progress, and fail") {
  const Workspace workspace;
  const auto text = read_file(workspace / "text.txt");
  const auto interrupt = [&](const char* flags, const char* cause,
                             const std::function<void(Program&)>& action) {
    const int64_t start = workspace.last_step();
    Program program(workspace.path, endless(flags));
    program.wait_until([&] { return workspace.last_step() > start; });
    action(program);
    assert_saves_and_stops(workspace, program, cause);
    write_file(workspace / "text.txt", text);
  };
  interrupt("--tp 2 --export exported", "signal 15", [](auto& run) { run.signal(SIGTERM); });
  CHECK_FALSE(exists(workspace / "exported"));
  interrupt("--dp-shard 2", "Press Ctrl-C again", [](auto& run) { run.signal_group(SIGINT); });
  interrupt("--pp 2", "signal 1 ", [](auto& run) { run.signal(SIGHUP); });
  interrupt("", "standard output was closed", [](auto& run) { run.close_output(); });
  interrupt("--tp 2", "text.txt has changed",
            [&](auto&) { write_file(workspace / "text.txt", ""); });
  interrupt("", "text.txt has changed", [&](auto&) {
    std::fstream(workspace / "text.txt", std::ios::in | std::ios::out) << "One";
  });
  assert_ends_as_uninterrupted(workspace);
}

TEST_CASE("a signal without a checkpoint folder says that nothing was saved") {
  const Workspace workspace;
  Program program(workspace.path, Workspace::command("--steps 1000000"));
  program.wait_until([&] { return workspace.last_step() > 0; });
  program.signal(SIGINT);
  const auto outcome = program.finish();
  CHECK(outcome.status > 0);
  CHECK(occurrences(outcome.errors, "nothing was saved") == 1);
}

TEST_CASE("a repeated Ctrl-C ends a job that cannot finish its step") {
  const Workspace workspace;
  Program program(workspace.path, endless("--tp 2"));
  program.wait_until([&] { return workspace.last_step() > 0; });
  REQUIRE(kill(program.children().at(1), SIGSTOP) == 0);
  program.signal(SIGINT);
  program.wait_until([&] { return occurrences(program.errors(), "Press Ctrl-C again") == 1; });
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  program.signal(SIGINT);
  CHECK(program.finish().status == 128 + SIGINT);
}

TEST_CASE("a run saves by the clock, and holds its outputs against a second job") {
  const Workspace workspace;
  Program program(workspace.path,
                  endless("--save-minutes 0.001 --export exported --trace trace.json"));
  program.wait_until([&] { return occurrences(workspace.list("saved"), " step-") > 0; });
  for (const char* flags :
       {"--checkpoint saved --metrics other", "--export exported --metrics other", ""}) {
    workspace.assert_refused(Workspace::command(flags), {"another job"});
  }
  workspace.assert_refused(Workspace::command("--trace trace.json --metrics other"),
                           {"another job", "trace.json"});
  program.signal(SIGTERM);
  assert_saves_and_stops(workspace, program, "signal 15");
}

TEST_CASE("a run with only --export keeps its steps when it stops, and can go on from them") {
  const Workspace workspace;
  Program program(workspace.path, Workspace::command("--steps 1000000 --export out --tp 2"));
  program.wait_until([&] { return workspace.last_step() > 0; });
  program.signal(SIGTERM);
  CHECK(occurrences(program.finish().errors, "--checkpoint out/unfinished") == 1);
  CHECK(workspace.list("out") == "unfinished");

  const auto flags = fmt::format("--steps {} --export out ", workspace.last_step() + 1);
  workspace.assert_refused(Workspace::command(flags), {"--checkpoint out/unfinished"});
  workspace.run(Workspace::command(flags + "--checkpoint out/unfinished"));
  CHECK(std::ssize(workspace.metrics()) == workspace.last_step());
  CHECK(workspace.list("out") == "config.json model.safetensors unfinished");
}

TEST_CASE("a log that is replaced or removed saves and stops the run") {
  const Workspace workspace;
  const auto interrupt = [&](const std::function<void()>& action) {
    const int64_t start = workspace.last_step();
    Program program(workspace.path, endless("--tensorboard events"));
    program.wait_until([&] { return workspace.last_step() > start; });
    action();
    const auto outcome = program.finish();
    CHECK(outcome.status == 1);
    CHECK(occurrences(outcome.errors, "removed, replaced or edited") == 1);
    CHECK(occurrences(outcome.errors, "is saved") == 1);
  };
  interrupt([&] { remove_all(workspace / "events"); });
  interrupt([&] {
    copy_file(workspace / "metrics.jsonl", workspace / "edited");
    rename(workspace / "edited", workspace / "metrics.jsonl");
  });
}

TEST_CASE("a last step that ruins the model replaces neither the export nor a checkpoint") {
  const Workspace workspace;
  const std::string flags = "--checkpoint saved --keep 1 --save-every 1 --export out ";
  workspace.run(Workspace::command(flags + "--steps 3"));
  const auto good = read_file(workspace / "out/model.safetensors");
  // The second command has no step left to take.
  for (const char* mesh : {"--pp 2", ""}) {
    const auto outcome =
        Program(workspace.path, Workspace::command(flags + "--lr 1e9 --weight-decay 1e9 " + mesh))
            .finish();
    INFO(outcome.errors);
    CHECK(outcome.status == 1);
    CHECK(occurrences(outcome.errors, "To go on from step 3") == 1);
  }
  CHECK(read_file(workspace / "out/model.safetensors") == good);
  CHECK(workspace.list("saved") == "step-00000003 step-00000004");
}

TEST_CASE("a log on a full disk saves and stops, unless that would cost the export") {
  const Workspace workspace;
  workspace.assert_refused(endless("--metrics /dev/full --tp 2"), {"No space left", "is saved"});
  CHECK(workspace.list("saved") == "step-00000002");

  const auto outcome =
      Program(workspace.path, saving("--steps 6 --metrics /dev/full --trace /dev/full "
                                     "--trace-steps 3 --export exported"))
          .finish();
  CHECK(outcome.status > 0);
  CHECK(occurrences(outcome.errors, "after step 6 of 6, and exported to exported") == 1);
  CHECK(workspace.list("saved") == "step-00000002 step-00000006");
  CHECK(workspace.list("exported") == "config.json model.safetensors");
}

TEST_CASE("a failed background save stops the run long before the next one is due") {
  const Workspace workspace;
  rlimit usual{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &usual) == 0);
  // Enough for the metrics of 300 steps, but not for a checkpoint.
  const rlimit small{60'000, usual.rlim_max};
  REQUIRE(setrlimit(RLIMIT_FSIZE, &small) == 0);
  Program program(workspace.path, endless("--save-every 100"));
  REQUIRE(setrlimit(RLIMIT_FSIZE, &usual) == 0);
  const auto outcome = program.finish();
  CHECK(occurrences(outcome.errors, "error: the checkpoint was not saved") == 1);
  CHECK(workspace.last_step() < 200);
}

// TESSERA_TEST_KILLS sets how many, and TESSERA_PROPERTY_SEED when they fall.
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
  const auto is_saving = [&] { return occurrences(workspace.list("saved"), ".unfinished") > 0; };
  const char* const given_seed = std::getenv("TESSERA_PROPERTY_SEED");
  const uint64_t seed = given_seed != nullptr ? std::stoull(given_seed) : 0;
  INFO("seed ", seed);
  std::mt19937_64 random(seed);
  int inside_saves = 0;
  for (int kill = 0; kill < kills; ++kill) {
    const int64_t start = workspace.last_step();
    Program program(workspace.path,
                    endless("--save-every 1 --keep 1 " + meshes[kill % meshes.size()]));
    program.wait_until([&] { return workspace.last_step() >= start + 2; });
    // Every other kill is for a save. The job is frozen to look, and goes on if it is not in one.
    for (bool is_placed = false; !is_placed;) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 20'000));
      program.signal_group(SIGSTOP);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      is_placed = kill % 2 == 1 || is_saving();
      program.signal_group(is_placed ? SIGKILL : SIGCONT);
    }
    const auto outcome = program.finish();
    REQUIRE(outcome.status == -SIGKILL);
    inside_saves += is_saving() ? 1 : 0;
    // A kill may cost the step being saved and the one after it, but no more.
    const bool lost_little = std::ranges::any_of(std::array{0, 1, 2}, [&](int lost) {
      return exists(workspace / fmt::format("saved/step-{:08}", workspace.last_step() - lost));
    });
    CHECK(lost_little);
    CHECK(occurrences(outcome.output, "Resumed after") == (kill > 0 ? 1 : 0));
  }
  MESSAGE(inside_saves, " of ", kills, " kills fell inside a save, in ", workspace.last_step(),
          " steps");
  CHECK(inside_saves > 0);
  assert_ends_as_uninterrupted(workspace);
  CHECK_FALSE(is_saving());
}

TEST_CASE("a loss that is not finite saves the steps before it, and deletes no checkpoint") {
  const Workspace workspace;
  auto model = models::build(models::read_config(workspace.path));
  model->named_parameters()["model.embed_tokens.weight"].detach()['!'].fill_(INFINITY);
  models::export_model(*model, World::from_environment(), workspace / "model");
  // Only the last sequence of step 3, which one rank alone takes, has that token.
  auto text = read_file(workspace / "text.txt");
  text[11 * 16 + 5] = '!';
  write_file(workspace / "text.txt", text);

  const auto command = saving("--model model --no-shuffle --keep 1");
  workspace.run(saving("--model model --no-shuffle --keep 1 --steps 1"));
  workspace.assert_refused(command + "--dp-shard 2 --export exported",
                           {"step 3", "not finite", "Step 2 is saved"});
  CHECK(workspace.last_step() == 2);
  CHECK(workspace.list("saved") == "step-00000001 step-00000002");
  CHECK_FALSE(exists(workspace / "exported"));

  write_file(workspace / "text.txt", std::string(200, '.'));
  CHECK(Program(workspace.path, command + "--allow-new-data").finish().status == 0);
  CHECK(workspace.metrics().column("step") == std::vector<double>{1, 2, 3, 4});
}

}  // namespace
}  // namespace tessera::testing
