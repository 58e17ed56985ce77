#include <regex>

#include <tessera/runtime/io/json.h>
#include <tessera/runtime/io/safetensors.h>

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// A tied Llama with dropout, so that the random state matters, and its optimizer.
struct Run {
  Run(const World& world, const ParallelDims& dims, bool uses_muon, uint64_t seed)
      : mesh(dims.build_mesh(world)) {
    manual_seed(seed);
    auto config = tiny_llama();
    config.num_hidden_layers = 1;
    config.tie_word_embeddings = true;
    config.attention_dropout = 0.2;
    model = models::build(config);
    models::parallelize(*model, mesh);
    if (uses_muon) {
      optimizer = std::make_unique<optim::Muon>(*model, optim::MuonOptions{.eps = 1e-4});
    } else {
      optimizer =
          std::make_unique<optim::AdamW>(*model, optim::AdamOptions{.lr = 0.01, .eps = 1e-4});
    }
  }

  /// Its batch comes from LibTorch's own generator. CUDA adds up to 16 tokens' gradients in order.
  at::Tensor step() const {
    optimizer->zero_grad();
    const auto loss = backpropagate(*model.ptr(), Text::random(37, 3, 5).split_over(mesh));
    optimizer->step();
    return full_tensor(loss);
  }

  StateDict state() const {
    auto all = with_prefix("model", state_dict(*model));
    all.merge(with_prefix("optimizer", optimizer->state_dict()));
    return all;
  }

  DeviceMesh mesh;
  models::LanguageModel model{nullptr};
  std::unique_ptr<optim::Optimizer> optimizer;
};

std::string entries_of(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    names.insert(entry.path().filename());
  }
  return fmt::format("{}", fmt::join(names, " "));
}

/// The tensors of tests/fixtures/checkpoint-v1 and checkpoint-v2, which two ranks saved.
StateDict fixture_state(const DeviceMesh& mesh) {
  return {{"rows", distribute_tensor(counting({5, 3}), mesh, {Shard(0)})},
          {"fused", distribute_tensor(counting({2, 12}).to(at::kBFloat16), mesh,
                                      {Shard(1, {.blocks = 3, .unit = 2})})},
          {"lone", distribute_tensor(torch::tensor({true}), mesh, {Shard(0)})},
          {"replicated", distribute_tensor(torch::arange(4), mesh, {Replicate()})},
          {"empty", torch::zeros({0, 2})},
          {"scalar", torch::tensor(0.25, at::kDouble)}};
}

const fs::path kFixtures = TESSERA_SOURCE_DIR "/tests/fixtures";

}  // namespace

TEST_SUITE("checkpoints, on any device and over gloo too") {
  TEST_CASE_RANKS("a run that resumes on another mesh at every step equals an unbroken one", 4) {
    const auto meshes = all_dims(world);
    const Run unbroken(world, {4, 1, 1}, false, 0);
    Tensors losses;
    for (size_t step = 0; step < meshes.size(); ++step) {
      losses.push_back(unbroken.step());
    }
    const TemporaryFolder folder(world);
    for (int64_t step = 0; step < std::ssize(meshes); ++step) {
      INFO(describe(meshes[step]));
      // Later runs start from other weights and another random state.
      const Run run(world, meshes[step], false, step);
      Checkpointer checkpointer(world, folder.path, {.keep = 2, .background = step % 2 == 1});
      const auto loaded = checkpointer.load(run.state());
      CHECK(loaded.value_or(CheckpointInfo{}).step == step);
      assert_close(run.step(), losses[step]);
      checkpointer.save(run.state(), {.step = step + 1});
      checkpointer.wait();
      if (step + 1 == std::ssize(meshes)) {
        assert_params_equal(*run.model, *unbroken.model, kReordered);
      }
    }
    CHECK(entries_of(folder.path) == "step-00000005 step-00000006");
  }

  TEST_CASE_RANKS("a folder of the user's among the checkpoints is neither read nor removed", 1) {
    const TemporaryFolder folder(world);
    for (const char* name : {"step-1", "step-100"}) {
      create_directory(folder / name);
    }
    Checkpointer checkpointer(world, folder.path, {.keep = 1});
    const StateDict state{{"weight", at::ones({2}, world.device())}};
    CHECK_FALSE(checkpointer.load(state));
    checkpointer.save(state, {.step = 2});
    checkpointer.wait();
    CHECK(entries_of(folder.path) == "step-00000002 step-1 step-100");
  }

  TEST_CASE_RANKS("pruning spares what an earlier `keep` holds, and what the user has touched", 1) {
    const TemporaryFolder folder(world);
    const StateDict state{{"weight", at::ones({2}, world.device())}};
    const auto go_on = [&](int64_t keep, const std::vector<int64_t>& steps) {
      Checkpointer checkpointer(world, folder.path, {.keep = keep});
      checkpointer.load(state);
      for (const int64_t step : steps) {
        checkpointer.save(state, {.step = step});
      }
      return std::regex_replace(entries_of(folder.path), std::regex("step-0*"), "");
    };
    CHECK(go_on(0, {2}) == "2");
    CHECK(go_on(2, {3, 4, 5}) == "2 4 5");
    create_directory(folder / "step-00000001");
    write_file(folder / "step-00000004/notes.txt", "the best so far");
    CHECK(go_on(1, {6}) == "1 2 4 5 6");
    CHECK(go_on(1, {7, 8}) == "1 2 4 8");
  }

  TEST_CASE_RANKS("state is read without side effect and restored while gradients exist", 2) {
    for (const bool uses_muon : {false, true}) {
      const Run unread(world, {1, 1, 2}, uses_muon, 0);
      const Tensors losses{unread.step(), unread.step(), unread.step()};
      const Run run(world, {1, 1, 2}, uses_muon, 0);
      const TemporaryFolder folder(world);
      Checkpointer checkpointer(world, folder.path, {.background = true});
      for (int64_t step = 0; step < 2; ++step) {
        // The step changes the tensors while they are being written.
        checkpointer.save(run.state(), {.step = step});
        assert_close(run.step(), losses[step], kExact);
      }
      CHECK(checkpointer.load(run.state()).value().step == 1);
      assert_close(run.step(), losses[1], kExact);
      assert_close(run.step(), losses[2], kExact);
      assert_params_equal(*run.model, *unread.model);
    }
  }

  TEST_CASE_RANKS("a pipeline's stage may have nothing to save", 2) {
    const TemporaryFolder folder(world);
    torch::nn::Sequential model(torch::nn::Tanh(), torch::nn::Linear(3, 3));
    const auto weight = model->parameters()[0].detach().clone();
    Pipeline pipeline(world, *model, chain_of(model), {PipelineLayout::split_at({"1"})});
    const auto state = state_dict(pipeline.stage());
    Checkpointer checkpointer(world, folder.path);
    checkpointer.save(state, {.step = 1});
    for (const auto& [name, tensor] : state) {
      tensor.detach().zero_();
    }
    CHECK(checkpointer.load(state).value().step == 1);
    CHECK((world.rank() == 0 ? state.empty()
                             : difference(state.at("1.weight"), weight, kExact).empty()));
  }

  TEST_CASE_RANKS("a lazy conjugate or negation is saved by its values", 2) {
    const TemporaryFolder folder(world);
    const auto values = at::complex(counting({1}) + 1, counting({1}) + 2);
    Checkpointer checkpointer(world, folder.path);
    checkpointer.save({{"conjugate", values.conj()}, {"negated", at::imag(values.conj())}}, {});
    const StateDict state{{"conjugate", at::zeros_like(values)}, {"negated", at::zeros({1})}};
    checkpointer.load(state);
    CHECK(state.at("conjugate").item<c10::complex<float>>().imag() == -2);
    CHECK(state.at("negated").item<float>() == -2);
  }

  TEST_CASE_RANKS("on the mesh that saved it, a rank needs no other rank's shard files", 3) {
    const TemporaryFolder folder(world);
    const StateDict state{
        {"rows", distribute_tensor(counting({6, 2}), line_mesh(world), {Shard(0)})}};
    Checkpointer(world, folder.path).save(state, {});
    // Each rank loads from a copy of its own, with the files of rank 0 for what is not sharded.
    const TemporaryFolder own;
    fs::copy(folder.path, own.path, fs::copy_options::recursive);
    for (const int64_t other : {1, 2}) {
      if (other != world.rank()) {
        REQUIRE(fs::remove(own / "step-00000000" / fmt::format("rank-{:05}.json", other)));
      }
    }
    state.at("rows").zero_();
    Checkpointer(world, own.path).load(state);
    assert_close(state.at("rows"), counting({6, 2}), kExact);
  }

  TEST_CASE_RANKS("every element is written by one rank", 4) {
    const TemporaryFolder folder(world);
    const Run run(world, {2, 1, 2}, false, 0);
    const auto state = run.state();
    Checkpointer(world, folder.path).save(state, {});
    std::map<std::string, size_t> written;
    for (int rank = 0; rank < 4; ++rank) {
      const detail::SafetensorsFile file(folder /
                                         fmt::format("step-00000000/rank-{:05}.safetensors", rank));
      for (const auto& [name, tensor] : file.tensors) {
        written[name] += tensor.bytes.size();
      }
    }
    for (const auto& [name, tensor] : state) {
      INFO(name);
      CHECK(written[name] == tensor.nbytes());
    }
  }
}

TEST_SUITE("checkpoint format") {
  TEST_CASE_RANKS("the committed checkpoint of each format version opens on any number of ranks", 1,
                  3) {
    for (const char* version : {"checkpoint-v1", "checkpoint-v2"}) {
      const TemporaryFolder folder(world);
      if (world.rank() == 0) {
        fs::copy(kFixtures / version, folder.path, fs::copy_options::recursive);
      }
      const auto expected = fixture_state(line_mesh(world));
      StateDict state;
      for (const auto& [name, tensor] : expected) {
        state[name] = at::zeros_like(tensor);
      }
      const auto info = Checkpointer(world, folder.path).load(state).value();
      CHECK(info.step == 7);
      CHECK(info.notes.at("purpose") == "fixture");
      for (const auto& [name, tensor] : expected) {
        assert_close(state[name], tensor, kExact);
      }
      const auto draw = [&] {
        return tessera::rand({4}, line_mesh(world), {Shard(0)}) + torch::rand({4});
      };
      const auto restored = draw();
      manual_seed(11);
      assert_close(restored, draw(), kExact);
    }
  }

  TEST_CASE_RANKS("a save still writes the files of format version 2", 2) {
    const TemporaryFolder folder(world);
    manual_seed(11);
    Checkpointer(world, folder.path)
        .save(fixture_state(line_mesh(world)), {.step = 7, .notes = {{"purpose", "fixture"}}});
    const fs::path step = "step-00000007";
    const auto fixture = kFixtures / "checkpoint-v2" / step;
    CHECK(entries_of(folder / step) == entries_of(fixture));
    // Each save has an id of its own, and a JSON file's first checksum covers it.
    const auto without_id = [](const fs::path& checkpoint, const char* name) {
      const std::string id = detail::read_json(checkpoint / "checkpoint.json").at("id");
      const auto bytes = std::regex_replace(read_file(checkpoint / name), std::regex(id), "ID");
      return std::regex_replace(bytes, std::regex(R"(^\{"checksum":"\w+")"), "");
    };
    // Rank 0 also saves LibTorch's generator, whose bytes are LibTorch's affair.
    for (const char* name : {"checkpoint.json", "rank-00001.json", "rank-00001.safetensors"}) {
      CHECK(without_id(folder / step, name) == without_id(fixture, name));
    }
  }
}

}  // namespace tessera::testing
