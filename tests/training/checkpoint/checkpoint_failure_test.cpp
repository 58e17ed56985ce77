#include <csignal>

#include <sys/resource.h>

#include <tessera/dtensor/extension.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

StateDict filled_with(const World& world, double value) {
  return {{"bias", torch::full({3}, value)},
          {"weight", tessera::full({64, 64}, value, line_mesh(world), {Shard(0)})}};
}

void check_filled_with(const StateDict& state, double value) {
  for (const auto& [name, tensor] : state) {
    assert_close(tensor, torch::full(tensor.sizes(), value), kExact);
  }
}

void on_rank_zero(const World& world, const std::function<void()>& action) {
  world.barrier();
  if (world.rank() == 0) {
    action();
  }
  world.barrier();
}

/// While it lives, a write of this process fails part of the way through, as on a full disk.
class SmallDisk {
 public:
  SmallDisk() {
    REQUIRE(getrlimit(RLIMIT_FSIZE, &previous_) == 0);
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit small{4096, previous_.rlim_max};
    REQUIRE(setrlimit(RLIMIT_FSIZE, &small) == 0);
  }
  ~SmallDisk() { setrlimit(RLIMIT_FSIZE, &previous_); }

 private:
  rlimit previous_{};
};

}  // namespace

TEST_SUITE("checkpoint failures") {
  TEST_CASE_RANKS("damage is named on every rank and nothing is loaded in its place", 2) {
    struct Damage {
      const char* file;
      std::function<void(std::string& bytes)> apply;
      const char* message;
    };
    const TemporaryFolder folder(world);
    Checkpointer checkpointer(world, folder.path);
    checkpointer.save(filled_with(world, 1), {.step = 1});
    checkpointer.save(filled_with(world, 2), {.step = 2});
    const auto state = filled_with(world, 0);
    const auto swap_text = [](const std::string& from, const std::string& to) {
      return [=](std::string& bytes) { bytes.replace(bytes.find(from), from.size(), to); };
    };
    for (const auto& damage : std::vector<Damage>{
             {"rank-00001.safetensors", [](auto& bytes) { bytes.back() ^= 1; },
              "weight does not match"},
             {"rank-00001.safetensors", [](auto& bytes) { bytes.pop_back(); }, "weight"},
             {"rank-00001.safetensors", swap_text("F32", "I32"), "weight"},
             {"rank-00000.safetensors", [](auto& bytes) { bytes.clear(); }, "too short"},
             {"rank-00001.json", swap_text("[32,64]", "[31,63]"), "checksum"},
             {"rank-00000.json", nullptr, "cannot open"},
             {"checkpoint.json", swap_text("\"step\":2", "\"step\":3"), "checksum"},
             {"checkpoint.json", [](auto& bytes) { bytes.resize(20); }, "not valid JSON"},
             {"checkpoint.json", swap_text("version\":2", "version\":3"), "format version is 3"}}) {
      const auto path = folder / "step-00000002" / damage.file;
      const auto original = read_file(path);
      on_rank_zero(world, [&] {
        auto bytes = original;
        fs::remove(path);
        if (damage.apply) {
          damage.apply(bytes);
          write_file(path, bytes);
        }
      });
      assert_throws([&] { checkpointer.load(state); },
                    {"newest checkpoint", path.string(), damage.message});
      check_filled_with(state, 0);
      on_rank_zero(world, [&] { write_file(path, original); });
    }
    auto unfit = state;
    unfit["weight"] = torch::zeros({2});
    assert_throws([&] { checkpointer.load(unfit); }, {"weight has shape [64, 64], not [2]"});
    check_filled_with(state, 0);
    CHECK(checkpointer.load(state).value().step == 2);
    check_filled_with(state, 2);
  }

  TEST_CASE_RANKS("a failed background save is an error though nothing waits for it", 1) {
    const TemporaryFolder folder(world);
    const SmallDisk disk;
    assert_throws(
        [&] {
          Checkpointer(world, folder.path, {.background = true})
              .save(filled_with(world, 1), {.step = 1});
        },
        {"the checkpoint was not saved"});
  }

  TEST_CASE_RANKS("a save that one rank cannot finish is an error and spares the one before", 2) {
    for (const bool background : {false, true}) {
      const TemporaryFolder folder(world);
      Checkpointer checkpointer(world, folder.path, {.keep = 1, .background = background});
      const auto state = filled_with(world, 1);
      checkpointer.save(state, {.step = 1});
      checkpointer.wait();
      world.barrier();
      // The first would replace the earlier checkpoint, and the second would retire it.
      for (const int64_t step : {1, 2}) {
        std::optional<SmallDisk> disk;
        if (world.rank() == 1) {
          disk.emplace();
        }
        assert_throws(
            [&] {
              checkpointer.save(filled_with(world, 2), {.step = step});
              checkpointer.wait();
            },
            {"not saved", "cannot write", "rank-00001.safetensors"});
        CHECK(std::ranges::distance(fs::directory_iterator(folder.path)) == 1);
        CHECK(checkpointer.load(state).value().step == 1);
        check_filled_with(state, 1);
      }
      checkpointer.save(filled_with(world, 3), {.step = 1});
      CHECK(checkpointer.load(state).value().step == 1);
      check_filled_with(state, 3);
    }
  }

  TEST_CASE_RANKS("what a killed save left behind is never loaded and is cleared away", 2) {
    const TemporaryFolder folder(world);
    Checkpointer checkpointer(world, folder.path);
    const auto state = filled_with(world, 1);
    CHECK_FALSE(checkpointer.load(state).has_value());
    checkpointer.save(state, {.step = 1});
    const auto unfinished = folder / ".unfinished-step-00000002";
    on_rank_zero(world, [&] {
      fs::copy(folder / "step-00000001", unfinished);
      fs::resize_file(unfinished / "rank-00001.safetensors", 100);
      write_file(folder / "notes.txt", "the user's own");
    });
    CHECK(checkpointer.load(state).value().step == 1);
    checkpointer.save(state, {.step = 3});
    CHECK_FALSE(exists(unfinished));
    CHECK(exists(folder / "notes.txt"));
    assert_throws([&] { checkpointer.save(state, {.step = 4 + world.rank()}); },
                  {"rank 0 has step 4", "rank 1 has step 5"});
  }

  TEST_CASE_RANKS("a rank's files from another save are refused", 2) {
    const TemporaryFolder folder(world);
    for (const char* run : {"first", "second"}) {
      Checkpointer(world, folder / run).save(filled_with(world, 1), {});
    }
    on_rank_zero(world, [&] {
      for (const char* name :
           {"step-00000000/rank-00001.json", "step-00000000/rank-00001.safetensors"}) {
        fs::rename(folder / "second" / name, folder / "first" / name);
      }
    });
    assert_throws([&] { Checkpointer(world, folder / "first").load(filled_with(world, 0)); },
                  {"rank-00001.json is from another save"});
  }

  TEST_CASE_RANKS("copies that differ by rank are named, and nothing is saved", 4) {
    const TemporaryFolder folder(world);
    Checkpointer checkpointer(world, folder.path);
    // One element of many, and only on the last rank.
    auto own = torch::zeros({300, 100});
    own[123][45] = world.rank() == 3 ? 1e-30 : 0;
    const auto cut = tessera::zeros({600, 100}, plane_mesh(world), {Replicate(), Shard(0)});
    detail::local_values(cut).copy_(own);
    assert_throws([&] { checkpointer.save({{"plain", own}}, {}); },
                  {"plain on ranks 0 and 3 differ", "Give every rank"});
    assert_throws([&] { checkpointer.save({{"cut", cut}}, {}); }, {"cut on ranks 1 and 3 differ"});
    std::ignore = torch::rand({world.rank()});
    assert_throws([&] { checkpointer.save({}, {}); }, {"differ", "an at::Generator of its own"});
    CHECK(fs::is_empty(folder.path));
  }

  TEST_CASE_RANKS("a value is narrowed only if that is asked for", 2) {
    const TemporaryFolder folder(world);
    const auto values = torch::tensor({1.5F, NAN, -2.F, 100000.5F});
    const auto rows = [&](const at::Tensor& whole) {
      return StateDict{{"rows", distribute_tensor(whole, line_mesh(world), {Shard(0)})}};
    };
    Checkpointer checkpointer(world, folder.path);
    checkpointer.save(rows(values), {});
    const auto narrow = rows(torch::zeros({4}, at::kBFloat16));
    assert_throws([&] { checkpointer.load(narrow); }, {"rows", "Float", "BFloat16"});
    assert_close(narrow.at("rows"), torch::zeros({4}, at::kBFloat16), kExact);
    const auto wide = rows(torch::zeros({4}, at::kDouble));
    checkpointer.load(wide);
    assert_close(wide.at("rows"), values.to(at::kDouble), kExact);
    Checkpointer(world, folder.path, {.allows_narrowing = true}).load(narrow);
    assert_close(narrow.at("rows"), values.to(at::kBFloat16), kExact);
  }

  TEST_CASE_RANKS("a save neither hides behind a later step nor replaces another run's", 2) {
    const TemporaryFolder folder(world);
    const auto state = filled_with(world, 1);
    Checkpointer(world, folder.path).save(state, {.step = 700});
    Checkpointer other(world, folder.path, {.keep = 1});
    assert_throws([&] { other.save(state, {.step = 100}); }, {"step 100", "step-00000700"});
    assert_throws([&] { other.save(state, {.step = 700}); }, {"this run did not save"});
    other.save(state, {.step = 701});
    CHECK(exists(folder / "step-00000700"));
    for (const char* step : {"step-00000700/", "step-700"}) {
      assert_throws([&] { Checkpointer(world, folder / step); }, {"is one step"});
    }
  }

  TEST_CASE_RANKS("a save that only rank 0 calls names the missing ranks", 3) {
    const TemporaryFolder folder(world);
    world.barrier();
    const auto impatient =
        World::from_environment({.device = at::kCPU, .timeout = std::chrono::seconds(2)});
    Checkpointer checkpointer(impatient, folder.path);
    if (world.rank() == 0) {
      assert_throws([&] { checkpointer.save({{"bias", torch::ones({3})}}, {}); },
                    {"ranks 1", "2 to save a checkpoint"});
    }
    world.barrier();
    CHECK(fs::is_empty(folder.path));
  }
}

}  // namespace tessera::testing
