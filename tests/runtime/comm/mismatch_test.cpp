#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/scoped_value.h>

#include "support/common.h"
#include "support/processes.h"

namespace tessera::testing {
namespace {

at::Tensor partial_ones(const DeviceMesh& mesh, at::IntArrayRef sizes,
                        at::ScalarType dtype = at::kFloat, ReduceOp op = ReduceOp::Sum) {
  return DistributedTensor::from_local(torch::ones(sizes, dtype), mesh, {Partial(op)},
                                       {.shape = sizes.vec(), .check = false});
}

/// `action` throws with both of the mesh's ranks and all `parts`, and the mesh works afterwards.
void assert_disagreement(const DeviceMesh& mesh, Words parts, const std::function<void()>& action) {
  parts.insert(parts.end(),
               {"ranks disagree", rank_here(mesh.ranks()[0]), rank_here(mesh.ranks()[1])});
  assert_throws(action, parts);
  assert_close(DistributedTensor(partial_ones(mesh, {2})).full_tensor(), torch::full({2}, 2.0));
}

}  // namespace

TEST_SUITE("disagreements, also over gloo") {
  TEST_CASE_RANKS("ranks of a sub-mesh that disagree on a collective are shown both calls", 4) {
    const auto mesh = plane_mesh(world)["tp"];
    const bool is_odd = mesh.local_rank() == 1;
    const auto gather_one_of = [&](const at::Tensor& even, const at::Tensor& odd) {
      return [=] { DistributedTensor(is_odd ? odd : even).full_tensor(); };
    };
    const auto usual = partial_ones(mesh, {2, 3});
    assert_disagreement(
        mesh, {"all_reduce", "all_gather", "along tp"},
        gather_one_of(usual, distribute_tensor(counting({2, 3}), mesh, {Shard(0)})));
    assert_disagreement(mesh, {"24 bytes", "4000000 bytes"},
                        gather_one_of(usual, partial_ones(mesh, {1000000})));
    assert_disagreement(mesh, {"[2, 3]", "[3, 2]"},
                        gather_one_of(usual, partial_ones(mesh, {3, 2})));
    assert_disagreement(mesh, {"Float", "Int"},
                        gather_one_of(usual, partial_ones(mesh, {2, 3}, at::kInt)));
    assert_disagreement(
        mesh, {"(sum)", "(max)"},
        gather_one_of(usual, partial_ones(mesh, {2, 3}, at::kFloat, ReduceOp::Max)));
    assert_disagreement(mesh, {"layers.0.mlp", "layers.1.mlp"}, [&] {
      const detail::ScopedValue<std::string_view> module(detail::Recording::module,
                                                         is_odd ? "layers.1.mlp" : "layers.0.mlp");
      DistributedTensor(usual).full_tensor();
    });
  }

  TEST_CASE_RANKS("a disagreement leaves the outputs alone, however far ranks have run ahead", 2) {
    const auto mesh = line_mesh(world);
    auto& group = detail::everyone_in(world);
    const auto output = torch::zeros({4});
    const auto input = torch::ones({4});
    assert_disagreement(mesh, {"shape, layout or name"}, [&] {
      const auto first =
          group.all_reduce({.tag = static_cast<uint64_t>(world.rank())}, {input}, {output});
      if (world.rank() == 0) {
        group.all_reduce({}, {input}, {output})();
      }
      first();
    });
    assert_disagreement(mesh, {"another size"}, [&] {
      const detail::Message expected{output.narrow(0, 0, 3 + world.rank())};
      group.all_to_all({}, 0, {{input}, {input}}, {expected, expected})();
    });
    assert_disagreement(mesh, {"shape, layout or name"}, [&] {
      group.all_gather({.tag = static_cast<uint64_t>(world.rank())}, {input},
                       {{output}, {output}})();
    });
    CHECK(output.eq(0).all().item<bool>());
  }

  TEST_CASE_RANKS("a rank that skips backward is caught, though its next collective looks alike",
                  2) {
    auto& group = detail::everyone_in(world);
    const auto reduce = [&](const at::Tensor& tensor) {
      auto sum = torch::empty_like(tensor);
      group.all_reduce({.axis = "x"}, {tensor.detach()}, {sum})();
      return sum;
    };
    const auto weight = torch::ones({3}).requires_grad_();
    weight.register_hook(reduce);
    assert_disagreement(line_mesh(world), {"during backward"}, [&] {
      if (world.rank() == 0) {
        (2 * weight).sum().backward();
      }
      reduce(weight);
    });
  }
}

}  // namespace tessera::testing
