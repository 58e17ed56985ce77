#include "fsdp/network.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

/// Runs `check` under `fully_shard` and under `replicate`, each with a bucket for about a block.
void under_both(const World& world, const std::function<void(Network&)>& change,
                const std::function<void(const Twins&)>& check) {
  for (const bool shards : {true, false}) {
    INFO("fully_shard: ", shards);
    const Twins pair(line_mesh(world), change);
    if (shards) {
      shard_blocks(*pair.model, pair.mesh);
    } else {
      replicate(*pair.model, pair.mesh, {.bucket_bytes = 300});
    }
    check(pair);
  }
}

void set_trainable(const torch::nn::Module& module, bool is_trainable) {
  for (const auto& parameter : module.parameters()) {
    parameter.requires_grad_(is_trainable);
  }
}

}  // namespace

TEST_SUITE("awkward parameters, on any device and over gloo too") {
  TEST_CASE_RANKS("frozen parameters stay still and train once they are unfrozen", 2) {
    const auto freeze = [](Network& network) {
      set_trainable(*network.blocks[0], false);
      set_trainable(*network.blocks[2]->up, false);
    };
    under_both(world, freeze, [](const Twins& pair) {
      pair.train();
      for (const auto& network : {pair.model, pair.reference}) {
        set_trainable(*network, true);
        set_trainable(*network->blocks[3], false);
      }
      pair.train();
    });
  }

  TEST_CASE_RANKS("an unused parameter gets no gradient and does not hold up its unit", 2) {
    const auto add_unused = [](Network& network) {
      for (const auto& block : network.blocks) {
        block->register_parameter("unused", torch::ones({3}));
      }
    };
    under_both(world, add_unused, [](const Twins& pair) {
      const CollectiveRecorder recorder;
      size_t summed_early = 0;
      pair.backward([&](Network& network, const at::Tensor& input) {
        const auto hidden = network.blocks[0]->forward(input);
        if (is_distributed_tensor(hidden)) {
          hidden.register_hook([&](const at::Tensor& /*gradient*/) {
            summed_early = gradient_sums(recorder).size();
          });
        }
        return network.blocks[3]->forward(network.blocks[2]->forward(hidden));
      });
      CHECK(summed_early >= 2);
      pair.update();
      pair.train();
    });
  }

  TEST_CASE_RANKS("blocks may be called twice or in a new order or changed in place", 2, 3) {
    under_both(world, nullptr, [](const Twins& pair) {
      for (const auto& order : std::vector<std::vector<int>>{{0, 1, 0, 2, 2, 3, 1}, {3, 1}, {2}}) {
        pair.train([&](Network& network, at::Tensor hidden) {
          for (const int index : order) {
            hidden = network.blocks[index]->forward(hidden);
            hidden.mul_(0.5).select(1, 0).add_(1);
          }
          return hidden;
        });
      }
    });
  }

  TEST_CASE_RANKS("a weight tied under two units has one owner and a summed gradient", 2) {
    const auto tie = [](Network& network) {
      auto& block = *network.blocks[2];
      block.up->weight = block.register_parameter("tied", network.blocks[0]->up->weight);
    };
    under_both(world, tie, [](const Twins& pair) {
      pair.train();
      CHECK(pair.model->blocks[2]->up->weight.is_same(pair.model->blocks[0]->up->weight));
    });
  }

  TEST_CASE_RANKS("0-dim and one-element and mixed-dtype parameters share a unit", 3) {
    const auto add_odd_ones = [](Network& network) {
      auto& block = *network.blocks[1];
      block.register_parameter("scale", torch::tensor(0.5F));
      block.register_parameter("offset", torch::ones({1}, at::kDouble));
      block.register_parameter("narrow", torch::ones({5}, at::kBFloat16));
      block.register_parameter("order", torch::arange(5).flip(0), /*requires_grad=*/false);
    };
    under_both(world, add_odd_ones, [](const Twins& pair) {
      const auto compute = [](Network& network, const at::Tensor& input) {
        const auto own = network.blocks[1]->named_parameters();
        return network.forward(input * own["narrow"]).index_select(1, own["order"]) * own["scale"] +
               own["offset"];
      };
      // Each rank rounds its part of the bf16 gradient.
      pair.train(compute, {0x1p-6, 0x1p-8});
    });
  }

  TEST_CASE_RANKS("forward passes without backward leave training as it was", 2) {
    under_both(world, nullptr, [](const Twins& pair) {
      const auto batch = torch::randn({3, 5});
      const auto evaluate = [&] {
        assert_close(pair.model->forward(shard_batch(batch, pair.mesh)),
                     pair.reference->forward(batch));
      };
      for (int round = 0; round < 2; ++round) {
        {
          const c10::InferenceMode inference;
          evaluate();
        }
        // Its optimizer is built after the evaluation.
        pair.train();
        evaluate();
        pair.backward();
        {
          const at::NoGradGuard no_grad;
          evaluate();
        }
        pair.update();
      }
    });
  }

  TEST_CASE_RANKS("penalties on weights and on gradients and a cast of the model work", 2) {
    under_both(world, nullptr, [](const Twins& pair) {
      pair.train([](Network& network, const at::Tensor& input) {
        return network.forward(input) + 0.1 * network.blocks[1]->up->weight.square().sum();
      });
      pair.train([](Network& network, const at::Tensor& input) {
        const auto leaf = input.detach().requires_grad_();
        return torch::autograd::grad({network.forward(leaf).sum()}, {leaf}, {}, true, true)[0];
      });
      pair.model->to(at::kDouble);
      pair.reference->to(at::kDouble);
      pair.train([](Network& network, const at::Tensor& input) {
        return network.forward(input.to(at::kDouble));
      });
    });
  }

  TEST_CASE_RANKS("training goes on after a backward pass that threw", 2) {
    under_both(world, nullptr, [](const Twins& pair) {
      const auto input = shard_batch(torch::randn({4, 5}), pair.mesh);
      const auto hidden = pair.model->blocks[0]->forward(input);
      hidden.register_hook([](const at::Tensor& /*gradient*/) { TORCH_CHECK(false, "given up"); });
      const auto loss =
          pair.model->blocks[3]->forward(pair.model->blocks[2]->forward(hidden)).sum();
      for (const bool drops : {true, false}) {
        assert_throws([&] { loss.backward({}, /*retain_graph=*/true); }, {"given up"});
        for (const auto& parameter : pair.model->parameters()) {
          auto& gradient = parameter.mutable_grad();
          gradient = drops || !gradient.defined() ? at::Tensor() : gradient.zero_();
        }
        pair.backward();
        assert_grads_close(*pair.model, *pair.reference);
        pair.model->zero_grad();
        pair.reference->zero_grad();
      }
      pair.train();
    });
  }

  TEST_CASE_RANKS("a write through to_local reaches the next forward pass", 2) {
    for (const std::string_view kind : {"as it is", "unsharded", "cast"}) {
      INFO(kind);
      const Twins pair(line_mesh(world));
      const auto units = shard_blocks(*pair.model, pair.mesh);
      const auto dtype = kind == "cast" ? at::kDouble : at::kFloat;
      if (kind == "unsharded") {
        std::ranges::for_each(units, &ShardedUnit::unshard);
      } else if (kind == "cast") {
        pair.model->to(dtype);
        pair.reference->to(dtype);
      }
      const at::NoGradGuard no_grad;
      const auto batch = torch::randn({3, 5}, dtype);
      const auto weight = pair.model->blocks[3]->up->weight;
      const auto kept = local_part(weight.data());
      for (int round = 0; round < 4; ++round) {
        assert_close(pair.model->blocks[3]->forward(shard_batch(batch, pair.mesh)),
                     pair.reference->blocks[3]->forward(batch));
        (round % 2 == 0 ? local_part(weight) : kept).add_(1);
        pair.reference->blocks[3]->up->weight.add_(1);
      }
      // This one bypasses the version counter.
      local_part(pair.model->blocks[3]->down->weight).data().add_(1);
      pair.reference->blocks[3]->down->weight.add_(1);
      units[3].reshard();
      assert_close(pair.model->forward(shard_batch(batch, pair.mesh)),
                   pair.reference->forward(batch));
    }
  }

  TEST_CASE_RANKS("ranks may skip their empty shards when they write to a unit", 2) {
    torch::nn::Module module;
    const auto gate = module.register_parameter("gate", torch::ones({1, 4}));
    const auto weight = module.register_parameter("weight", torch::ones({4, 4}));
    const auto mesh = line_mesh(world);
    fully_shard(module, mesh);
    const at::NoGradGuard no_grad;
    for (const double value : {1, 2}) {
      const auto gated = shard_batch(torch::ones({2, 4}), mesh) * gate;
      assert_close(gated.mm(weight), torch::full({2, 4}, 4 * value * value), kExact);
      for (const auto& part : {local_part(gate), local_part(weight)}) {
        if (part.numel() > 0) {
          part.add_(1);
        }
      }
    }
  }

  TEST_CASE_RANKS("parameters that share memory are refused, unless they lie side by side", 2) {
    const Twins pair(line_mesh(world));
    const auto& block = *pair.model->blocks[0];
    const auto flat =
        torch::cat({block.up->weight.flatten(), block.down->weight.flatten()}).detach();
    block.up->weight.set_data(flat.narrow(0, 0, 35).view({7, 5}));
    block.down->weight.set_data(block.up->weight.t());
    assert_throws([&] { fully_shard(*pair.model, pair.mesh); },
                  {"0.up.weight and 0.down.weight share memory"});
    block.down->weight.set_data(flat.narrow(0, 35, 35).view({5, 7}));
    torch::nn::Module nested;
    nested.register_parameter("outer", flat.narrow(0, 0, 9), /*requires_grad=*/false);
    nested.register_parameter("frozen", flat.narrow(0, 1, 2), /*requires_grad=*/false);
    nested.register_parameter("inner", flat.narrow(0, 5, 2).detach());
    assert_throws([&] { replicate(nested, pair.mesh); }, {"outer and inner share memory"});
    fully_shard(*pair.model, pair.mesh);
    pair.train();
  }

  TEST_CASE_RANKS("shared memory is found in buffers, between gaps and in distributed views", 2) {
    const auto mesh = plane_mesh(world);
    const auto replicate_both = [&](const at::Tensor& first, const at::Tensor& second,
                                    bool is_buffer) {
      torch::nn::Module module;
      const auto trained = module.register_parameter("first", first.detach());
      is_buffer ? module.register_buffer("second", second)
                : module.register_parameter("second", second);
      replicate(module, mesh["dp"]);
      assert_close(trained, first, kExact);
      return trained.sum();
    };
    const auto plain = counting({4, 6});
    for (const auto& all : Tensors{plain, distribute_tensor(plain, mesh["tp"], {Shard(0)})}) {
      for (const bool is_buffer : {false, true}) {
        const auto loss = replicate_both(all.slice(1, 0, 4), all.slice(1, 3), is_buffer);
        assert_throws([&] { loss.backward(); }, {"first and second share memory"});
        replicate_both(all.slice(1, 0, 3), all.slice(1, 3), is_buffer).backward();
      }
    }
  }

  TEST_CASE_RANKS("a view of a gradient follows later passes, and they follow writes to it", 2, 4) {
    for (const bool shards : {false, true}) {
      const Twins pair(world.size() == 2 ? line_mesh(world) : plane_mesh(world));
      shards ? void(shard_blocks(*pair.model, pair.mesh)) : replicate(*pair.model, pair.mesh);
      const auto pass = [&](int64_t rows) {
        const auto batch = counting({rows, 5}).sin();
        backward_from(pair.model->forward(shard_batch(batch, pair.mesh)));
        backward_from(pair.reference->forward(batch));
      };
      const auto gradient = [](const Network& network) {
        return network.blocks[1]->up->weight.grad();
      };
      pass(4);
      const auto view = gradient(*pair.model).t();
      const auto expected = gradient(*pair.reference).t();
      const auto& bias = pair.model->blocks[2]->up->bias;
      const auto part = world.rank() == 0 ? local_part(bias.grad()) : at::Tensor();
      for (const int64_t rows : {5, 6}) {
        {
          const NoGradientSync later;
          pass(rows);
        }
        pass(rows + 2);
        assert_close(view, expected, {1e-5, 1e-5});
        CHECK((world.rank() != 0 || part.equal(local_part(bias.grad()))));
        view.mul_(0.5);
        expected.mul_(0.5);
        assert_grads_close(*pair.model, *pair.reference, {1e-5, 1e-5});
      }
    }
  }

  TEST_CASE_RANKS("a hook may write to gradients whose sum is under way", 2) {
    under_both(world, nullptr, [](const Twins& pair) {
      pair.train([](Network& network, const at::Tensor& input) {
        const auto hidden = network.blocks[0]->forward(input);
        hidden.register_hook([&network](const at::Tensor& /*gradient*/) {
          for (const auto& parameter : network.blocks[3]->parameters()) {
            parameter.grad().mul_(0.5);
          }
        });
        return network.blocks[3]->forward(hidden);
      });
    });
  }

  TEST_CASE_RANKS("gradients that backward cuts from one tensor are read on one rank alone", 2) {
    const auto mesh = line_mesh(world);
    torch::nn::Module pair;
    const Tensors gains{pair.register_parameter("first", at::ones({})),
                        pair.register_parameter("second", at::ones({}))};
    replicate(pair, mesh);
    for (const int passes : {1, 2}) {
      (at::stack(gains) * shard_batch(counting({2}) + 3, mesh)).sum().backward();
      CHECK(gains[world.rank()].grad().item<float>() == passes * (3 + world.rank()));
    }
  }

  TEST_CASE_RANKS("replicas may keep their gradients in one plain buffer", 2) {
    const Twins pair(line_mesh(world));
    replicate(*pair.model, pair.mesh);
    const auto buffer = at::zeros({40}, world.device());
    pair.model->blocks[0]->up->weight.mutable_grad() = buffer.narrow(0, 5, 35).view({7, 5});
    for (const int64_t rows : {3, 4, 5, 6}) {
      if (rows == 5) {
        const NoGradientSync later;
        pair.backward();
        pair.model->zero_grad(/*set_to_none=*/false);
        pair.reference->zero_grad();
      }
      backward_from(pair.model->forward(shard_batch(counting({rows, 5}).sin(), pair.mesh)));
      backward_from(pair.reference->forward(counting({rows, 5}).sin()));
      assert_close(buffer.narrow(0, 5, 35), pair.reference->blocks[0]->up->weight.grad().flatten(),
                   {1e-5, 1e-5});
    }
  }

  TEST_CASE_RANKS("gradients that all lie in one buffer are summed once", 2) {
    const Twins pair(line_mesh(world));
    replicate(*pair.model, pair.mesh, {.bucket_bytes = 300});
    const auto buffer = at::zeros({4 * 82}, world.device());
    int64_t used = 0;
    for (const auto& parameter : pair.model->parameters()) {
      parameter.mutable_grad() = buffer.narrow(0, used, parameter.numel()).view(parameter.sizes());
      used += parameter.numel();
    }
    const CollectiveRecorder recorder;
    pair.backward();
    int64_t bytes = 0;
    for (const auto& record : gradient_sums(recorder)) {
      bytes += record.bytes;
    }
    CHECK(bytes == 4 * used);
    assert_grads_close(*pair.model, *pair.reference);
  }

  TEST_CASE_RANKS("one rank may train a model of its own, and look at its shards", 2) {
    const Twins pair(line_mesh(world));
    shard_blocks(*pair.model, pair.mesh);
    const DeviceMesh alone(world, {{"x", 1}}, {0});
    torch::nn::Linear probe(5, 1);
    if (world.rank() == 0) {
      replicate(*probe, alone);
    }
    for (int step = 0; step < 2; ++step) {
      const auto batch = torch::randn({4, 5});
      const auto features =
          full_tensor(pair.model->blocks[0]->forward(shard_batch(batch, pair.mesh)));
      assert_close(features, pair.reference->blocks[0]->forward(batch));
      if (world.rank() == 0) {
        probe(features.detach()).sum().backward();
        CHECK(local_part(pair.model->blocks[0]->up->weight).size(0) == 4);
      }
    }
    pair.train();
  }
}

}  // namespace tessera::testing
