#include "cli/program.h"
#include "support/formats.h"

// What needs a tokenizer or PEFT is compared with Hugging Face's libraries, in tests/parity.
namespace tessera::testing {
namespace {

/// Examples of these lengths, whose first two tokens are no targets. The last may be split.
void write_token_folder(const fs::path& folder, const std::vector<int64_t>& lengths) {
  std::vector<int64_t> ids;
  std::vector<int64_t> targets;
  std::vector<int64_t> examples;
  for (int64_t line = 1; line <= std::ssize(lengths); ++line) {
    for (int64_t index = 0; index < lengths[line - 1]; ++index) {
      ids.push_back(std::ssize(ids) + 1);
      targets.push_back(index < 2 ? 0 : 1);
    }
    examples.insert(examples.end(), {std::ssize(ids), line, line == std::ssize(lengths) ? 1 : 0});
  }
  create_directory(folder);
  write_file(folder / "ids.npy", npy_of(ids));
  write_file(folder / "targets.npy", npy_of(targets, "|u1"));
  write_file(folder / "examples.npy", npy_of(examples, "<i8"));
}

TEST_CASE("examples are packed in order, and only a text goes on in the next row") {
  const TemporaryFolder folder;
  write_token_folder(folder / "first", {3, 4, 3, 8});
  write_token_folder(folder / "second", {3});
  const TokenData data({folder / "first", folder / "second"}, {.sequence_length = 5});
  REQUIRE(data.sequences() == 4);
  const auto batch = data.batch(0, 4);
  constexpr int kNone = -100;
  assert_close(
      batch.inputs,
      torch::tensor({{1, 2, 4, 5, 6}, {8, 9, 0, 0, 0}, {11, 12, 13, 14, 15}, {16, 17, 1, 2, 0}}));
  assert_close(batch.targets, torch::tensor({{kNone, 3, kNone, 6, 7},
                                             {kNone, 10, kNone, kNone, kNone},
                                             {kNone, 13, 14, 15, 16},
                                             {17, 18, kNone, 3, kNone}}));
  assert_close(batch.documents,
               torch::tensor({{1, 1, 3, 3, 3}, {1, 1, 0, 0, 0}, {1, 1, 1, 1, 1}, {1, 1, 3, 3, 0}}));
  assert_throws([&] { TokenData(folder / "first", {.sequence_length = 2}); },
                {"line 2", "--seq 3"});
}

TEST_CASE("adapters are trained for epochs, and give the same alone as merged") {
  const Workspace workspace;
  write_token_folder(workspace / "tokens", {9, 12, 7, 20, 30});
  workspace.run("train --model config.json --data text.txt --steps 0 --export base");
  workspace.run(
      "train --model base --data tokens --seq 20 --batch 4 --epochs 2 --lora-rank 2 --lr 0.05 --tp "
      "2 "
      "--metrics metrics.jsonl --export merged --export-adapter adapter");
  // Five rows, twice.
  CHECK(workspace.metrics().size() == 3);
  const auto loss_of = [&](const std::string& flags) {
    const auto result = nlohmann::json::parse(workspace.run("eval --data tokens --json " + flags));
    CHECK(result["tokens"] == 78 - 5 * 2);
    return result["loss"].get<double>();
  };
  const double merged = loss_of("--model merged");
  CHECK(merged < loss_of("--model base"));
  CHECK(merged ==
        doctest::Approx(loss_of("--model base --adapter adapter --pp 2 --seq 30 --batch 1")));
  const std::string generate = "generate --prompt abc --max-tokens 5 --temperature 1 ";
  CHECK(workspace.run(generate + "--model merged") ==
        workspace.run(generate + "--model base --adapter adapter --tp 2"));
  CHECK(workspace.run(generate + "--model merged") ==
        workspace.run(generate + "--model merged --schedule zbv"));
  workspace.assert_refused(
      "train --model base --data tokens --lora-rank 2 --export-adapter adapter", {"--overwrite"});
}

}  // namespace
}  // namespace tessera::testing
