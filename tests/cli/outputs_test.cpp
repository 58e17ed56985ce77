#include <sys/stat.h>

#include "cli/program.h"
#include "support/formats.h"

namespace tessera::testing {
namespace {

TEST_CASE("an output that is an input, or is someone else's, is refused before any step") {
  const Workspace workspace;
  workspace.run(Workspace::command("--steps 0 --export base"));
  create_directory_symlink("base", workspace / "link");
  create_hard_link(workspace / "text.txt", workspace / "alias.txt");
  write_file(workspace / "run.toml", "lr = 0.1");
  const auto inputs = [&] {
    return read_file(workspace / "base/model.safetensors") + read_file(workspace / "text.txt") +
           read_file(workspace / "base/config.json") + read_file(workspace / "run.toml");
  };
  const auto before = inputs();
  for (const auto& [flags, cause] :
       {std::pair("--model base --export link/ --overwrite", "the model's source"),
        {"--model base/config.json --export base --overwrite", "the model's source"},
        {"--model base --trace link/config.json", "which the run reads"},
        {"--metrics alias.txt", "text.txt, which the run reads"},
        {"--config run.toml --trace run.toml", "which the run reads"},
        {"--trace ./metrics.jsonl", "a file of its own"},
        {"--trace base/model.safetensors", "--trace did not write"},
        {"--metrics base/config.json", "--metrics did not write"},
        {"--metrics /dev/stderr", "messages are sent"},
        {"--checkpoint saved --export saved/step-00000004", "saves a step"},
        {"--export base --tp 2", "--overwrite"}}) {
    workspace.assert_refused(Workspace::command(flags), {cause});
  }
  CHECK(workspace.metrics().empty());
  CHECK(inputs() == before);
  CHECK(workspace.list("base") == "config.json model.safetensors");
}

TEST_CASE("a run replaces its own export, in the folder of its other outputs") {
  const Workspace workspace;
  const std::string flags = "--checkpoint out --export out --metrics out/metrics.jsonl ";
  workspace.run(Workspace::command(flags + "--steps 1"));
  const auto first = read_file(workspace / "out/model.safetensors");
  workspace.run(Workspace::command(flags + "--steps 2"));
  CHECK(read_file(workspace / "out/model.safetensors") != first);

  workspace.run(Workspace::command("--seed 1 --export out --overwrite"));
  workspace.assert_refused(Workspace::command(flags), {"did not write"});
}

TEST_CASE("a copy of a checkpoint folder does not own the original's export") {
  const Workspace workspace;
  workspace.run(Workspace::command("--checkpoint saved --export out --steps 1"));
  fs::copy(workspace / "saved", workspace / "copy", fs::copy_options::recursive);
  workspace.assert_refused(Workspace::command("--checkpoint copy --export out"), {"did not write"});
}

TEST_CASE("a model that is put in the export's folder during the run is kept, and so is the run") {
  const Workspace workspace;
  // The run takes no step until its metrics have a reader.
  REQUIRE(mkfifo((workspace / "pipe").c_str(), 0600) == 0);
  Program program(workspace.path, Workspace::command("--metrics pipe --export out --overwrite"));
  program.wait_until([&] { return !program.output().empty(); });
  write_file(workspace / "out/model.safetensors", "another model");
  read_file(workspace / "pipe");
  CHECK(program.finish().status == 1);
  CHECK(read_file(workspace / "out/model.safetensors") == "another model");
  CHECK(workspace.list("out/unfinished") == "step-00000004");
}

TEST_CASE("--overwrite leaves nothing of the earlier model, and keeps other files and modes") {
  const Workspace workspace;
  create_directory(workspace / "out");
  for (const char* name : {"config.json", "model-00001-of-00002.safetensors", "tokenizer.json",
                           "model.safetensors.index.json", "notes.txt", "plot.py"}) {
    write_file(workspace / "out" / name, "earlier");
  }
  permissions(workspace / "out/config.json", fs::perms::owner_read);
  workspace.run(Workspace::command("--export out --overwrite"));
  CHECK(workspace.list("out") == "config.json model.safetensors notes.txt plot.py");
  CHECK(status(workspace / "out/config.json").permissions() == fs::perms::owner_read);
}

TEST_CASE("an export has its source's tokenizer, though the source is gone by then") {
  const Workspace workspace;
  workspace.run(Workspace::command("--steps 0 --export base"));
  write_file(workspace / "base/tokenizer.json", "{}");
  write_file(workspace / "ids.npy", npy_of(std::vector<int64_t>(100, 7)));
  // The run takes no step until its metrics have a reader.
  REQUIRE(mkfifo((workspace / "pipe").c_str(), 0600) == 0);
  Program program(workspace.path,
                  Workspace::command("--model base --data ids.npy --metrics pipe --export out"));
  program.wait_until([&] { return !program.output().empty(); });
  remove_all(workspace / "base");
  CHECK(occurrences(read_file(workspace / "pipe"), "\n") == 4);
  CHECK(program.finish().status == 0);
  CHECK(workspace.list("out") == "config.json model.safetensors tokenizer.json");
}

}  // namespace
}  // namespace tessera::testing
