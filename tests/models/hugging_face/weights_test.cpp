#include <csignal>

#include <sys/resource.h>

#include <tessera/runtime/io/safetensors.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

const std::string kTable = "model.embed_tokens.weight";

void write_weights(const fs::path& path, const StateDict& state) {
  std::vector<detail::SafetensorsWriter::Entry> entries;
  for (const auto& [name, tensor] : state) {
    entries.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  detail::SafetensorsWriter writer(path, entries);
  for (const auto& [name, tensor] : state) {
    writer.write(tensor);
  }
}

models::LanguageModel seeded_llama(uint64_t seed, bool is_tied = false) {
  auto config = tiny_llama();
  config.tie_word_embeddings = is_tied;
  manual_seed(seed);
  return models::build(config);
}

TEST_CASE("missing, surplus and misshapen tensors are all named, and the model is left alone") {
  const TemporaryFolder folder;
  auto state = full_state_dict(*seeded_llama(1));
  state.erase("model.norm.weight");
  state["model.layers.2.mlp.up_proj.weight"] = torch::ones({1});
  state["lm_head.weight"] = torch::ones({16, 37});
  write_weights(folder / "model.safetensors", state);
  auto model = seeded_llama(2);
  assert_throws(
      [&] { models::load_weights(*model, folder.path); },
      {folder.path, "model.norm.weight is missing", "model.layers.2.mlp.up_proj.weight is surplus",
       "lm_head.weight has shape [16, 37], not [37, 16]"});
  assert_params_equal(*model, *seeded_llama(2));

  state[kTable] = state[kTable].to(at::kChar);
  write_weights(folder / "model.safetensors", state);
  assert_throws([&] { models::load_weights(*model, folder.path); }, {kTable, "must be floating"});
}

TEST_CASE("a tied weight may be stored under either name or both, if they are equal") {
  const TemporaryFolder folder;
  const auto saved = seeded_llama(1, /*is_tied=*/true);
  auto state = full_state_dict(*saved);
  const auto load = [&] {
    write_weights(folder / "model.safetensors", state);
    auto model = seeded_llama(2, /*is_tied=*/true);
    models::load_weights(*model, folder.path);
    assert_params_equal(*model, *saved);
  };
  load();
  state["lm_head.weight"] = state.at(kTable);
  load();
  state[kTable] = state[kTable] + 1;
  assert_throws(load, {"lm_head.weight differs", "tie_word_embeddings"});
  state.erase(kTable);
  load();
}

TEST_CASE("an index must name whole files inside its folder, which hold each tensor once") {
  const TemporaryFolder folder;
  const auto inner = folder / "model";
  create_directory(inner);
  auto model = seeded_llama(2);
  const auto load = [&] { models::load_weights(*model, inner); };
  const auto index = [&](const std::string& second) {
    write_file(inner / "model.safetensors.index.json",
               R"({"weight_map": {"some": "first", "other": )" + second + "}}");
  };
  assert_throws(load, {"neither model.safetensors nor", "name its config.json"});
  write_file(inner / "pytorch_model.bin", "");
  assert_throws(load, {"Pickled weights are not read"});
  write_file(inner / "model.safetensors.index.json", "{}");
  assert_throws(load, {"index.json", "weight_map"});

  auto state = full_state_dict(*seeded_llama(1));
  write_weights(folder / "second", {{kTable, state.extract(kTable).mapped()}});
  write_weights(inner / "first", state);
  for (const std::string& outside :
       {std::string("\"../second\""), '"' + (folder / "second").string() + '"', std::string("7")}) {
    index(outside);
    assert_throws(load, {"the file of other must be inside the folder"});
  }
  index("\"second\"");
  assert_throws(load, {"cannot open", "second"});
  copy_file(inner / "first", inner / "copy");
  index("\"copy\"");
  assert_throws(load, {"is stored twice"});

  // The hub's cache makes every file of a folder a link.
  create_symlink(folder / "second", inner / "second");
  index("\"second\"");
  load();
  assert_params_equal(*model, *seeded_llama(1));
}

TEST_CASE_RANKS("an export loads on another mesh, has its source's files, and spares that", 2) {
  const TemporaryFolder folder(world);
  const auto mesh = ParallelDims{.dp_shard = 2}.build_mesh(world);
  auto model = seeded_llama(1);
  models::parallelize(*model, ParallelDims{.tp = 2}.build_mesh(world));
  models::export_model(*seeded_llama(2), world, folder / "source");
  if (world.rank() == 0) {
    for (const char* name : {"tokenizer.json", "merges.txt", "modeling_own.py", "optimizer.pt"}) {
      write_file(folder / "source" / name, name);
    }
  }
  models::export_model(*model, world, folder / "copy", folder / "source");
  const auto loaded = models::load(folder / "copy", mesh);
  assert_params_equal(*loaded, *seeded_llama(1));
  for (const char* kept : {"tokenizer.json", "merges.txt", "modeling_own.py"}) {
    CHECK(read_file(folder / "copy" / kept) == kept);
  }
  CHECK(std::distance(fs::directory_iterator(folder / "copy"), {}) == 5);

  assert_throws(
      [&] { models::export_model(*model, world, folder / "source/.", folder / "source"); },
      {"the model's source"});
  // Rank 0 runs out of room in the middle of the weights, while rank 1 has more to give it.
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit usual{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit small{8192, usual.rlim_max};
  REQUIRE(setrlimit(RLIMIT_FSIZE, &small) == 0);
  assert_throws([&] { models::export_model(*model, world, folder / "source"); }, {"not exported"});
  REQUIRE(setrlimit(RLIMIT_FSIZE, &usual) == 0);
  const auto spared = models::load(folder / "source", mesh);
  assert_params_equal(*spared, *seeded_llama(2));
  CHECK(std::distance(fs::directory_iterator(folder / "source"), {}) == 6);
}

}  // namespace
}  // namespace tessera::testing
