#include <tessera/runtime/io/safetensors.h>
#include <tessera/runtime/support/memory_meter.h>

#include "support/common.h"
#include "support/training_step.h"

// tests/fixtures/exported/make.py has the model, and tests/parity has larger ones.
namespace tessera::testing {
namespace {

const fs::path kExportFolder = fs::path(TESSERA_SOURCE_DIR) / "tests/fixtures/exported";
const fs::path kDecoderFile = kExportFolder / "decoder.pt2";

StateDict tensors_in_file(const fs::path& path) {
  const detail::SafetensorsFile file(path);
  StateDict tensors;
  for (const auto& [name, stored] : file.tensors) {
    tensors[name] = stored.read(detail::whole_region(stored.sizes));
  }
  return tensors;
}

/// Compares one step with PyTorch's, and returns how many all-reduces it took along "tp".
int64_t check_pytorchs_step(ExportedModule& model, const std::optional<DeviceMesh>& rows = {}) {
  const auto expected = tensors_in_file(kExportFolder / "results.safetensors");
  const auto field = [&](const char* name) {
    return rows ? shard_batch(expected.at(name), *rows) : expected.at(name);
  };
  model->eval();
  const CollectiveRecorder recorder;
  const auto loss = tessera::cross_entropy(model(field("tokens")), field("targets"));
  loss.backward();
  const int64_t all_reduces = recorder.count(Collective::AllReduce, "tp");
  CHECK(recorder.fallbacks().empty());
  assert_close(loss, expected.at("loss"));
  CHECK(model->parameters().size() + 3 == expected.size());
  for (const auto& parameter : model->named_parameters()) {
    INFO(parameter.key());
    assert_close(parameter->grad(), expected.at(parameter.key()), kReordered);
  }
  return all_reduces;
}

}  // namespace

TEST_CASE("an exported model has its names from Python, and gives PyTorch's gradients") {
  auto model = load_exported(kDecoderFile);
  CHECK(model->name() == "Decoder");
  CHECK(model->input_names() == std::vector<std::string>{"tokens"});
  CHECK(model->blocks().size() == 2);
  CHECK(model->state_dict_keys().at("head.weight") == "embedding.weight");
  CHECK_FALSE(model->state_dict_keys().contains("rates"));
  const auto tokens = model->example_inputs().at(0);
  CHECK_FALSE(model(tokens).equal(model(tokens)));
  check_pytorchs_step(model);

  CHECK(model(torch::ones({1, 1}, at::kLong)).sizes() == at::IntArrayRef{1, 1, 256});
  CHECK(model(torch::ones({7, 64}, at::kLong)).sizes() == at::IntArrayRef{7, 64, 256});
  assert_throws([&] { model(torch::ones({2, 65}, at::kLong)); }, {"dim 1 of tokens", "64 at most"});
  assert_throws([&] { model(torch::ones({2, 5})); }, {"tokens must be Long with 2 dims"});
  assert_throws([&] { model(tokens, tokens); }, {"takes the tensors (tokens), but got 2"});

  const auto plain = model(tokens);
  register_forward_hook(*model->named_modules()["head"],
                        [](Tensors& results) { results[0] = -results[0]; });
  assert_close(model(tokens), -plain, kExact);
}

TEST_CASE_RANKS("plans, FSDP, recomputation and checkpoints work on an exported model", 4) {
  const auto mesh = plane_mesh(world);
  SUBCASE("a plan by hand") {
    auto model = load_exported(kDecoderFile);
    parallelize_module(*model, mesh["tp"],
                       {{"embedding", RowwiseParallel()},
                        {"blocks.*.qkv", ColwiseParallel().shard_options({.blocks = 3})},
                        {"blocks.*.out", RowwiseParallel()},
                        {"blocks.*.mlp.0", ColwiseParallel()},
                        {"blocks.*.mlp.2", RowwiseParallel()}});
    CHECK(check_pytorchs_step(model) == 10);
  }
  SUBCASE("an inferred plan with all the rest") {
    const TemporaryFolder folder(world);
    auto model = load_exported(kDecoderFile, mesh);
    auto plan =
        infer_plan(*model, model->example_inputs(), mesh["tp"], {.sequence_parallel = true});
    CHECK_MESSAGE(plan.source.find("output_layouts(Shard(1))") != std::string::npos, plan.source);
    plan.emplace_back("blocks.*", Recompute());
    parallelize_module(*model, mesh["tp"], plan);
    for (const auto& block : model->blocks()) {
      fully_shard(*block, mesh["dp"]);
    }
    fully_shard(*model, mesh["dp"]);
    check_pytorchs_step(model, mesh["dp"]);

    torch::optim::SGD(model->parameters(), 0.1).step();
    Checkpointer(world, folder / "saved").save(state_dict(*model), {.step = 1});
    auto resumed = load_exported(kDecoderFile);
    parallelize_module(*resumed, mesh.flatten(),
                       infer_plan(*resumed, resumed->example_inputs(), mesh.flatten()));
    CHECK(Checkpointer(world, folder / "saved").load(state_dict(*resumed)).has_value());
    assert_params_equal(*resumed, *model);

    save_weights(*model, world, folder / "weights.safetensors");
    const auto written = tensors_in_file(folder / "weights.safetensors");
    CHECK(written.size() == model->parameters().size() + 2);
    assert_close(written.at("head.weight"), model->named_parameters()["embedding.weight"], kExact);
    assert_throws([&] { save_weights(*model, world, folder / "absent/weights"); }, {"absent"});
  }
  SUBCASE("a rank reads only its part of a large parameter") {
    const auto whole = load_exported(kDecoderFile)->named_parameters()["embedding.weight"];
    auto model = load_exported(kDecoderFile, mesh);
    const auto table = model->named_parameters()["embedding.weight"];
    const detail::MemoryMeter bytes;
    parallelize_module(*model->named_modules()["embedding"], mesh.flatten(),
                       {{"", RowwiseParallel()}});
    const auto part = local_part(table);
    // The shard, and the values on their way into it.
    CHECK(bytes.peak() < static_cast<int64_t>(3 * part.nbytes()));
    assert_close(part, whole.chunk(4)[world.rank()], kExact);
  }
}

}  // namespace tessera::testing
