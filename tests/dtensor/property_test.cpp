#include <set>

#include <ATen/record_function.h>

#include <tessera/dtensor/rules/rule_table.h>

#include "dtensor/op_samples.h"

namespace tessera::testing {
namespace {

constexpr Tolerance kDouble{1e-9, 1e-10};

/// Empty if the case agrees with one process, and nothing if one process refuses it.
std::optional<std::string> run_case(const OpCase& drawn, Draw& draw, const World& world) {
  const auto mesh = draw.mesh(world);
  Tensors laid_out;
  std::string layouts;
  const int64_t surely_distributed = draw.below(std::ssize(drawn.inputs));
  for (const auto& input : drawn.inputs) {
    const bool stays_plain = std::ssize(laid_out) != surely_distributed && draw.below(6) == 0;
    laid_out.push_back(stays_plain ? input : draw.lay_out(input, mesh));
    layouts += "\n  " + (stays_plain ? c10::str("plain ", input.sizes())
                                     : DistributedTensor(laid_out.back()).describe());
  }
  std::string problem;
  const auto error = error_of([&] {
    problem = compare_with_unsharded(drawn.computation, drawn.inputs, laid_out, kDouble);
  });
  if (problem.starts_with("the unsharded computation threw")) {
    return std::nullopt;
  }
  problem += error;
  return problem.empty()
             ? problem
             : fmt::format("{} on {}: {}{}", drawn.name, mesh.to_string(), problem, layouts);
}

/// Returns the first mismatch among `cases` that one process accepts, taking the samplers in turn.
std::string first_mismatch(const std::vector<OpSampler>& samplers, int64_t cases,
                           const World& world) {
  for (int64_t seed = 0, done = 0; done < cases; ++seed) {
    Draw draw(seed * 16 + world.size());
    const auto problem = run_case(samplers[seed % samplers.size()](draw), draw, world);
    if (problem && !problem->empty()) {
      return fmt::format("case {}: {}", seed, *problem);
    }
    done += problem ? 1 : 0;
  }
  return "";
}

std::set<std::string> ops_seen;

std::unique_ptr<at::ObserverContext> note_op(const at::RecordFunction& function) {
  const auto inputs = function.inputs();
  detail::for_each_operand({inputs.begin(), inputs.end()}, [&](Operand, const at::Tensor& tensor) {
    if (is_distributed_tensor(tensor)) {
      ops_seen.insert(detail::base_name(function.name()));
    }
  });
  return nullptr;
}

/// Makes a view of one of `values`, writes to one, or combines two.
void take_random_step(Tensors& values, Draw& draw, const DeviceMesh& mesh) {
  const auto value = values[draw.below(std::ssize(values))];
  const auto other = values[draw.below(std::ssize(values))];
  const int64_t dim = draw.dim(value);
  const int64_t size = value.dim() > 0 ? value.size(dim) : 0;
  const auto placements = Draw(draw.below(INT32_MAX)).placements(value, mesh);
  switch (draw.below(9)) {
    case 0:
      return values.push_back(value.permute(draw.permutation(value.dim())));
    case 1:
      return values.push_back(size > 0 ? value.select(dim, draw.below(size)) : value.unsqueeze(0));
    case 2:
      return values.push_back(
          size > 0 ? value.slice(dim, draw.below(size), draw.between(1, size), draw.between(1, 2))
                   : value);
    case 3:
      return values.push_back(value.is_contiguous() ? value.view(draw.reshaping(value))
                                                    : value.contiguous());
    case 4:
      value.mul_(draw.between(2, 3));
      return;
    case 5:
      value.add_(other.sum() / 8);
      return;
    case 6:
      value.copy_(value.abs().clamp_max(2) - 1);
      return;
    case 7:
      return values.push_back(value * 2 + (value.sizes() == other.sizes() ? other : other.sum()));
    default:
      // The copy hides whether `redistribute` returned the tensor itself.
      values.push_back(is_distributed_tensor(value) ? DistributedTensor(value)
                                                          .redistribute(mesh, placements)
                                                          .clone(at::MemoryFormat::Contiguous)
                                                    : value.clone(at::MemoryFormat::Contiguous));
  }
}

}  // namespace

TEST_SUITE_BEGIN("properties");

TEST_CASE_RANKS("ops equal one process in values and gradients on any layout", 2, 4, 6, 8) {
  CHECK_EQ(first_mismatch(written_samplers(), property_cases(8000 / world.size()), world),
           std::string());
}

TEST_CASE_RANKS("every elementwise overload equals one process", 2, 4) {
  CHECK_EQ(first_mismatch(elementwise_samplers(), property_cases(4000 / world.size()), world),
           std::string());
}

TEST_CASE_RANKS("random programs of views, writes and moves equal one process", 2, 4, 8) {
  const OpSampler program = [&](Draw& draw) {
    const auto run = [seed = draw.below(INT32_MAX), &world](const Tensors& inputs) {
      Draw choices(seed);
      const auto mesh =
          is_distributed_tensor(inputs[0]) ? DistributedTensor(inputs[0]).mesh() : line_mesh(world);
      Tensors values{inputs[0].clone(at::MemoryFormat::Contiguous)};
      for (int step = 0; step < 8; ++step) {
        Draw step_choices(choices.below(INT32_MAX));
        take_random_step(values, step_choices, mesh);
      }
      return values;
    };
    return OpCase{"a program", {draw.reals(draw.shape(draw.between(1, 3))).requires_grad_()}, run};
  };
  CHECK_EQ(first_mismatch({program}, property_cases(2400 / world.size()), world), std::string());
}

TEST_CASE_RANKS("the samples reach every rule that can run on a CPU", 2) {
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback(note_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  CHECK_EQ(first_mismatch(written_samplers(), 2500, world), std::string());
  CHECK_EQ(first_mismatch(elementwise_samplers(), 2500, world), std::string());
  at::removeCallback(handle);
  // Only CUDA has the first, and random ops have no one-process value to compare with.
  const auto exempt = detail::split(
      "_masked_scale _fused_rms_norm _fused_rms_norm_backward "
      "bernoulli cauchy exponential geometric log_normal native_dropout normal normal_functional "
      "rand_like randint_like randn_like random uniform");
  std::set<std::string> missed;
  for (const auto& op : ops_with_rules()) {
    const auto name = detail::base_name(op.substr(0, op.find('.')));
    const bool is_gpu_attention =
        name.starts_with("_scaled_dot_product_") && name.find("cpu") == std::string::npos;
    if (!ops_seen.contains(name) && std::ranges::count(exempt, name) == 0 && !is_gpu_attention) {
      missed.insert(name);
    }
  }
  CHECK_EQ(fmt::format("{}", fmt::join(missed, " ")), std::string());
  CHECK(ops_with_rules().size() >= 1200);
}

TEST_CASE_RANKS("a wrong rule makes the property tests fail", 2) {
  // Each rank would sum its own part of the dim, and each would add the bias.
  register_rule("aten::cumsum", Rule::elementwise());
  CHECK(first_mismatch(written_samplers(), 3000, world).find("cumsum") != std::string::npos);
  register_rule("aten::addmm", Rule("mn,mk,kn->mn"));
  CHECK(first_mismatch(written_samplers(), 3000, world) != "");
  const auto addmm = [](const Tensors& x) { return Tensors{x[0].addmm(x[1], x[2])}; };
  CHECK(check_rule(addmm, {counting({2, 2}), counting({2, 4}), counting({4, 2})},
                   line_mesh(world)) != "");
}

TEST_CASE_RANKS("every pair of layouts converts with the right values and gradients", 4, 6) {
  const auto mesh = plane_mesh(world);
  Placements kinds{Replicate(), Shard(0), Shard(1), Shard(1, {.blocks = 2})};
  for (const auto op :
       {ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Max, ReduceOp::Min, ReduceOp::Product}) {
    kinds.emplace_back(Partial(op));
  }
  std::vector<std::pair<DeviceMesh, Placements>> layouts{
      {mesh[{"tp", "dp"}], {Shard(1), Shard(1)}},
      {DeviceMesh(world, {{"all", world.size()}}), {Shard(0)}}};
  for (const auto& first : kinds) {
    for (const auto& second : kinds) {
      if (error_of([&] { empty({1, 2}, mesh, {first, second}); }).empty()) {
        layouts.push_back({mesh, {first, second}});
      }
    }
  }
  REQUIRE(layouts.size() > 60);
  Draw draw(0);
  for (const auto& [from_mesh, from] : layouts) {
    for (const auto& [to_mesh, to] : layouts) {
      INFO(to_string(from), " to ", to_string(to));
      const auto whole = draw.reals({draw.size(), 2 * draw.size()});
      const auto source = scatter_parts(whole, from_mesh, from).requires_grad_();
      const auto moved = DistributedTensor(source).redistribute(to_mesh, to);
      if (!std::ranges::any_of(to, [](const auto& placement) {
            return std::holds_alternative<Partial>(placement);
          })) {
        assert_close(moved.to_local(), distribute_tensor(whole, to_mesh, to).to_local(), kExact);
      }
      const auto result = moved.full_tensor();
      assert_close(result, whole, kExact);
      result.backward(whole * 2);
      assert_close(source.grad(), whole * 2, kExact);
    }
  }
}

TEST_SUITE_END();

}  // namespace tessera::testing
