#include "cli/program.h"

namespace tessera::testing {
namespace {

std::string run_example(const Workspace& workspace, int ranks, const std::string& name,
                        const std::string& arguments = "") {
  // A link, since the build's path may have spaces.
  create_symlink(fs::path(TESSERA_BIN_DIR) / name, workspace / name);
  return workspace.run(fmt::format("run -n {} ./{} {}", ranks, name, arguments));
}

TEST_CASE("each example that takes no arguments runs on two ranks") {
  const Workspace workspace;
  int64_t examples = 0;
  for (const auto& entry : fs::directory_iterator(fs::path(TESSERA_SOURCE_DIR) / "examples")) {
    if (entry.path().extension() == ".cpp" && occurrences(read_file(entry), "int main()") > 0) {
      run_example(workspace, 2, entry.path().stem());
      ++examples;
    }
  }
  CHECK(examples > 0);
}

TEST_CASE("a family that a program registers is trained by the stock trainer") {
  const Workspace workspace;
  CHECK(occurrences(run_example(workspace, 2, "own_family", "text.txt"), "CappedForCausalLM") == 1);
}

TEST_CASE("the train_llama example has the losses of tessera train") {
  const Workspace workspace;
  std::istringstream output(run_example(workspace, 4, "train_llama", "text.txt config.json 4"));
  for (const double expected : workspace.train("--batch 8 --seq 128").column("loss")) {
    std::string word;
    double loss = 0;
    output >> word >> word >> word >> loss;
    CHECK(loss == doctest::Approx(expected));
  }
}

TEST_CASE("the generate example picks the tokens that one process picks") {
  const Workspace workspace;
  manual_seed(0);
  auto model = models::build(models::read_config(workspace.path));
  models::export_model(*model, World::from_environment(), workspace / "model");
  write_file(workspace / "prompt.txt", "The");
  model->eval();
  auto tokens = read_tokens(workspace / "prompt.txt");
  std::vector<int64_t> expected;
  for (int step = 0; step < 6; ++step) {
    expected.push_back(model(tokens.unsqueeze(0))[0][-1].argmax().item<int64_t>());
    tokens = torch::cat({tokens, torch::tensor({expected.back()})});
  }
  CHECK(run_example(workspace, 2, "generate", "model prompt.txt 6") ==
        fmt::format("{}\n", fmt::join(expected, " ")));
}

}  // namespace
}  // namespace tessera::testing
