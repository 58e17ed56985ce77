#include <regex>

#include "cli/program.h"

namespace tessera::testing {
namespace {

int64_t progress_lines(const std::string& text, const std::string& start, const std::string& end) {
  const std::regex line(start + R"(step +\d+/60  loss \d\.\d{4}  \d+ tokens/s  )" +
                        R"(\d:\d\d:\d\d left  \d+ MB)" + end);
  return std::distance(std::sregex_iterator(text.begin(), text.end(), line), {});
}

TEST_CASE("a terminal gets a progress line for every step, and a pipe gets a few plain lines") {
  const Workspace workspace;
  const auto command = Workspace::command("--steps 60");
  const auto shown = Program(workspace.path, command + " --tp 2", /*on_terminal=*/true).finish();
  CHECK(shown.status == 0);
  CHECK(progress_lines(shown.output, "\r", "\x1b\\[K") == 60);
  CHECK(occurrences(shown.output, "\n") < 30);
  CHECK(shown.output.ends_with("\n"));

  const auto plain = workspace.run(command);
  CHECK(progress_lines(plain, "", "\n") == 21);
  CHECK(plain.find_first_of("\r\x1b") == std::string::npos);
  const auto last_loss = workspace.metrics().column("loss").back();
  CHECK(occurrences(plain, fmt::format("step 60/60  loss {:.4f}", last_loss)) == 1);
}

TEST_CASE("the metrics file gains a line a step, with the schedule's rate") {
  const Workspace workspace;
  write_file(workspace / "metrics.jsonl", "{\"step\": 9, \"earlier\": 1}\n");
  workspace.run(Workspace::command(
      "--steps 6 --lr 0.04 --warmup 2 --lr-schedule linear --dp-shard 2 --peak-tflops 0.5"));
  const auto metrics = workspace.metrics();
  CHECK(metrics.column("earlier").size() == 1);
  CHECK(metrics.column("step") == std::vector<double>{9, 1, 2, 3, 4, 5, 6});
  CHECK(metrics.column("lr") == std::vector{0.02, 0.04, 0.04, 0.03, 0.02, 0.01});
  CHECK(metrics.column("loss").back() < metrics.column("loss").front());
  for (const auto& line : metrics | std::views::drop(1)) {
    const double tokens = line.at("tokens_per_s").get<double>() * line.at("step_ms").get<double>();
    CHECK(tokens / 1000 == doctest::Approx(4 * 16));
    CHECK(line.at("grad_norm").get<double>() > 0);
    // Six operations a token for each weight of a matrix, and for each key's channel.
    const double flops = 6 * (2 * (16 * (16 + 8 + 8 + 16 + 3 * 22) + 16 * 16) + 16 * 128);
    CHECK(line.at("mfu").get<double>() * 2 * 0.5e12 ==
          doctest::Approx(flops * line.at("tokens_per_s").get<double>()));
    // LibTorch alone takes tens of megabytes, so this catches a wrong unit.
    CHECK(line.at("peak_rss_mb").get<double>() > 20);
    CHECK(line.at("peak_rss_mb").get<double>() < 8000);
  }
}

TEST_CASE("a resumed run has each step once in its metrics, and leaves other runs' lines alone") {
  const Workspace workspace;
  const auto path = workspace / "metrics.jsonl";
  const auto steps = [&] { return fmt::format("{}", workspace.metrics().column("step")); };
  workspace.run(Workspace::command("--steps 2"));
  const auto resumable = [](const std::string& flags) {
    return Workspace::command("--checkpoint saved --save-every 2 " + flags);
  };
  // As if it were killed before its first save, and then in the middle of the line of step 4.
  workspace.run(resumable("--steps 1"));
  remove_all(workspace / "saved/step-00000001");
  workspace.run(resumable("--steps 4"));
  CHECK(steps() == "[1, 2, 1, 2, 3, 4]");
  remove_all(workspace / "saved/step-00000004");
  resize_file(path, file_size(path) - 30);
  workspace.run(resumable("--steps 3"));
  CHECK(steps() == "[1, 2, 1, 2, 3]");

  workspace.run(Workspace::command("--steps 4"));
  workspace.run(resumable("--steps 3 --eval-data text.txt --eval-batches 1"));
  CHECK(steps() == "[1, 2, 1, 2, 3, 1, 2, 3, 4]");
  CHECK(workspace.metrics().at(4).contains("eval_loss"));
}

TEST_CASE("a line of metrics goes only when the same folder's run takes its step again") {
  const Workspace workspace;
  const auto path = workspace / "metrics.jsonl";
  const std::string saving = "--save-every 2 --eval-batches 1 --checkpoint ";
  workspace.run(Workspace::command(saving + "saved --eval-data text.txt"));
  const auto whole = read_file(path);
  const auto first = workspace.metrics();

  fs::copy(workspace / "saved", workspace / "branch", fs::copy_options::recursive);
  remove_all(workspace / "branch/step-00000004");
  workspace.run(Workspace::command(saving + "branch --steps 3"));
  workspace.run(Workspace::command(saving + "saved --eval-data config.json"));
  CHECK(read_file(path).starts_with(whole));
  CHECK(workspace.metrics().back().at("eval_data") == "config.json");

  remove_all(workspace / "saved/step-00000004");
  rename(workspace / "saved", workspace / "moved");
  workspace.run(Workspace::command(saving + "moved --steps 3"));
  const auto last = workspace.metrics();
  REQUIRE(last.column("step") == std::vector<double>{1, 2, 3, 4, 3, 4});
  CHECK(last[2].at("step_ms") != first[2].at("step_ms"));
  CHECK(last[3] == first[3]);
}

TEST_CASE("names from the user cannot command the terminal") {
  const Workspace workspace;
  const auto output = workspace.run(Workspace::command("--steps 0 --export café\x1b[2J"));
  CHECK(occurrences(output, R"(Exported to café\x1b[2J)") == 1);
  workspace.assert_refused(Workspace::command("--data \x1b]0;\x9b\"x\""), {R"(\x1b]0;\x9b"x")"});
}

TEST_CASE("a trace shows each rank's compute and collectives, for the chosen steps only") {
  const Workspace workspace;
  const auto count_events = [&](const std::string& steps) {
    workspace.train("--tp 2 --trace trace.json --trace-steps " + steps);
    const auto trace = nlohmann::json::parse(read_file(workspace / "trace.json"));
    std::map<std::string, int64_t> counts;
    for (const auto& event : trace.at("traceEvents")) {
      if (event.at("ph") == "X") {
        REQUIRE(event.at("dur").get<double>() >= 0);
        ++counts[fmt::format("{} {} {}", event.at("pid").get<int>(),
                             event.at("cat").get<std::string>(),
                             event.at("name").get<std::string>())];
      }
    }
    return counts;
  };
  auto one_step = count_events("3");
  auto two_steps = count_events("2,4");
  for (const char* event :
       {"0 compute tessera::swiglu", "1 compute MmBackward0", "0 collective tessera::all_gather",
        "1 collective tessera::reduce_scatter"}) {
    INFO(std::string(event));
    CHECK(one_step[event] > 0);
    CHECK(two_steps[event] == 2 * one_step[event]);
  }
  CHECK(one_step["0 compute tessera::swiglu"] == tiny_llama().num_hidden_layers);
}

}  // namespace
}  // namespace tessera::testing
