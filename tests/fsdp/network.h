#pragma once

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {

struct ResidualBlock : torch::nn::Module {
  ResidualBlock(int64_t width, int64_t hidden)
      : up(register_module("up", torch::nn::Linear(width, hidden))),
        down(register_module("down", torch::nn::Linear(hidden, width))) {}

  at::Tensor forward(const at::Tensor& input) { return input + down(up(input).tanh()); }

  torch::nn::Linear up;
  torch::nn::Linear down;
};

/// Blocks of stock layers, with no hooks anywhere.
struct Network : torch::nn::Module {
  explicit Network(int depth = 4, int64_t width = 5, int64_t hidden = 7) {
    for (int index = 0; index < depth; ++index) {
      blocks.push_back(
          register_module(std::to_string(index), std::make_shared<ResidualBlock>(width, hidden)));
    }
  }

  at::Tensor forward(at::Tensor hidden) {
    for (const auto& block : blocks) {
      hidden = block->forward(hidden);
    }
    return hidden;
  }

  std::vector<std::shared_ptr<ResidualBlock>> blocks;
};

inline std::vector<ShardedUnit> shard_blocks(Network& network, const DeviceMesh& mesh,
                                             const FullyShardOptions& options = {}) {
  std::vector<ShardedUnit> units;
  for (const auto& block : network.blocks) {
    units.push_back(fully_shard(*block, mesh, options));
  }
  fully_shard(network, mesh, options);
  return units;
}

using NetworkCall = std::function<at::Tensor(Network& network, const at::Tensor& input)>;

inline at::Tensor all_blocks(Network& network, const at::Tensor& input) {
  return network.forward(input);
}

/// A network that is to be distributed, and its one-process reference.
struct Twins {
  explicit Twins(DeviceMesh mesh, const std::function<void(Network&)>& change = nullptr)
      : mesh(std::move(mesh)) {
    std::tie(model, reference) = twins([&] {
      auto network = std::make_shared<Network>();
      if (change) {
        change(*network);
      }
      return network;
    });
  }

  /// Adds the gradients of a new batch to both.
  void backward(const NetworkCall& compute = all_blocks) const {
    const auto batch = torch::randn({5, 5});
    compute(*model, shard_batch(batch, mesh)).square().mean().backward();
    compute(*reference, batch).square().mean().backward();
  }

  /// Compares the gradients, takes a step, and compares the parameters.
  void update(Tolerance tolerance = {}) const {
    assert_grads_close(*model, *reference, tolerance);
    for (const auto& network : {model, reference}) {
      torch::optim::SGD(network->parameters(), 0.05).step();
      network->zero_grad();
    }
    assert_params_equal(*model, *reference, tolerance);
  }

  /// The later steps prefetch by what the first has taught.
  void train(const NetworkCall& compute = all_blocks, Tolerance tolerance = {}) const {
    for (int step = 0; step < 3; ++step) {
      backward(compute);
      update(tolerance);
    }
  }

  DeviceMesh mesh;
  std::shared_ptr<Network> model;
  std::shared_ptr<Network> reference;
};

}  // namespace tessera::testing
