#include "support/common.h"

namespace tessera::testing {
namespace {

struct ThawingRun {
  ThawingRun(const DeviceMesh& mesh, bool is_sharded) {
    if (is_sharded) {
      fully_shard(*layer, mesh);
    }
  }

  void step() {
    optimizer.zero_grad();
    layer(counting({2, 256}).sin()).square().sum().backward();
    optimizer.step();
  }

  StateDict state() {
    auto all = with_prefix("optimizer", optimizer.state_dict());
    all.merge(state_dict(*layer));
    return all;
  }

  torch::nn::Linear layer = twins([] { return torch::nn::Linear(256, 256); }).first;
  optim::AdamW optimizer{*layer};
};

uintmax_t bytes_under(const fs::path& folder) {
  uintmax_t bytes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    bytes += entry.is_regular_file() ? entry.file_size() : 0;
  }
  return bytes;
}

}  // namespace

TEST_CASE_RANKS("an optimizer resumes alike whatever is frozen at the save or the load", 2) {
  const auto mesh = line_mesh(world);
  for (int flags = 0; flags < 32; ++flags) {
    CAPTURE(flags);
    const auto has = [&](int bit) { return (flags >> bit & 1) != 0; };
    const bool was_trained = has(0);
    ThawingRun saved(mesh, /*is_sharded=*/has(1));
    saved.layer->weight.requires_grad_(was_trained);
    saved.step();
    saved.layer->weight.requires_grad_(was_trained && has(2));
    const TemporaryFolder folder(world);
    Checkpointer(world, folder.path).save(saved.state(), {.step = 1});
    // A weight that was never trained has moments of zero, which are not written.
    CHECK((bytes_under(folder.path) > 2 * saved.layer->weight.nbytes()) == was_trained);

    ThawingRun resumed(mesh, /*is_sharded=*/has(3));
    if (has(2)) {
      resumed.step();
    }
    resumed.layer->weight.requires_grad_(has(4));
    Checkpointer(world, folder.path).load(resumed.state());
    for (auto* run : {&saved, &resumed}) {
      run->layer->weight.requires_grad_(true);
      run->step();
    }
    assert_params_equal(*resumed.layer, *saved.layer, {});
  }
}

}  // namespace tessera::testing
