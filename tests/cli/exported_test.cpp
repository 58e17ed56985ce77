#include <tessera/runtime/io/safetensors.h>

#include "cli/program.h"

namespace tessera::testing {
namespace {

TEST_CASE("an exported model trains alike on any mesh, resumes, and exports a state dict") {
  const Workspace workspace;
  copy_file(fs::path(TESSERA_SOURCE_DIR) / "tests/fixtures/exported/decoder.pt2",
            workspace / "model.pt2");
  const std::string model = "--model model.pt2 --seq 16 --lr 0.01 ";
  const auto expected = workspace.train(model).column("loss");
  workspace.train(model + "--steps 2 --tp 2 --checkpoint saved");
  const auto resumed =
      workspace.train(model + "--dp-shard 2 --recompute block --checkpoint saved --export out")
          .column("loss");
  REQUIRE(resumed.size() == 2);
  CHECK(resumed[1] == doctest::Approx(expected[3]).epsilon(1e-4));
  const detail::SafetensorsFile written(workspace / "out/model.safetensors");
  CHECK(written.tensors.at("head.weight").bytes == written.tensors.at("embedding.weight").bytes);
  CHECK(written.tensors.contains("scale"));
  CHECK_FALSE(written.tensors.contains("rates"));

  workspace.assert_refused(Workspace::command(model + "--pp 2"), {"cannot be split into stages"});
  workspace.assert_refused(Workspace::command("--model model.pt2 --seq 65"), {"--seq (65)", "64"});
  workspace.assert_refused("generate --model model.pt2 --prompt The --max-tokens 2",
                           {"exported model", "generate in Python"});

  create_symlink(fs::path(TESSERA_BIN_DIR) / "exported_model", workspace / "example");
  CHECK(occurrences(workspace.run("run -n 2 ./example model.pt2 text.txt own.safetensors"),
                    "loss") == 20);
  CHECK(detail::SafetensorsFile(workspace / "own.safetensors").tensors.size() ==
        written.tensors.size());
}

}  // namespace
}  // namespace tessera::testing
