#include <set>

#include <ATen/record_function.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/text.h>
#include <tessera/training/run/stages.h>

#include "dtensor/rules/op_samples.h"

namespace tessera::testing {
namespace {

constexpr Tolerance kDouble{1e-9, 1e-10};

/// Notes in `problem` a result that is contiguous only in one process, where `view` needs that.
Computation with_contiguity(const Computation& computation, std::string& problem) {
  return [&, expected = std::vector<bool>()](const Tensors& inputs) mutable {
    auto results = computation(inputs);
    const bool is_reference = std::ranges::none_of(inputs, is_distributed_tensor);
    for (size_t index = 0; index < results.size(); ++index) {
      const bool is_contiguous = !results[index].defined() || results[index].is_contiguous();
      if (is_reference) {
        expected.push_back(is_contiguous);
      } else if (!is_contiguous && expected.at(index)) {
        problem += fmt::format("result {} is not contiguous. ", index);
      }
    }
    return results;
  };
}

/// Empty if the case agrees with one process, and nothing if one process refuses it.
std::optional<std::string> run_case(const OpCase& drawn, Draw& draw, const DeviceMesh& mesh) {
  Tensors whole;
  Tensors laid_out;
  std::string layouts;
  const int64_t surely_distributed = draw.below(std::ssize(drawn.inputs));
  for (const auto& on_host : drawn.inputs) {
    const auto input =
        on_host.detach().to(mesh.world().device()).requires_grad_(on_host.requires_grad());
    const bool stays_plain = std::ssize(laid_out) != surely_distributed && draw.below(6) == 0;
    laid_out.push_back(stays_plain ? input : draw.lay_out(input, mesh));
    whole.push_back(at::empty_strided(input.sizes(), laid_out.back().strides(), input.options())
                        .copy_(input.detach())
                        .requires_grad_(input.requires_grad()));
    layouts += c10::str("\n  ",
                        stays_plain ? c10::str("plain ", input.sizes())
                                    : DistributedTensor(laid_out.back()).describe(),
                        ", strides ", laid_out.back().strides());
  }
  INFO(drawn.name, " on ", mesh.to_string(), layouts);
  std::string problem;
  const auto difference =
      compare_with_unsharded(with_contiguity(drawn.computation, problem), whole, laid_out, kDouble);
  if (difference.starts_with("the unsharded computation threw")) {
    return std::nullopt;
  }
  problem += difference;
  return problem.empty() ? problem : fmt::format("on {}: {}{}", mesh.to_string(), problem, layouts);
}

struct Survey {
  /// The first mismatch of each sampler that has one.
  std::string mismatches;
  /// The samplers whose every case one process refused.
  std::set<std::string> refused;
  int64_t cases_on_three_axes = 0;
};

/// Some samples draw LibTorch's warnings about deprecated or slow uses.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

/// Runs `cases` that one process accepts, taking the samplers in turn.
Survey survey(const std::vector<OpSampler>& samplers, int64_t cases, const World& world) {
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  Survey found;
  std::set<std::string> accepted;
  std::set<std::string> failed;
  const int64_t first = (property_seed() * 16 + world.size()) * 1'000'003;
  for (int64_t seed = first, done = 0; done < cases; ++seed) {
    INFO("case ", seed);
    Draw draw(seed);
    const auto drawn = samplers[seed % samplers.size()](draw);
    const auto mesh = draw.mesh(world);
    const auto problem = run_case(drawn, draw, mesh);
    (problem ? accepted : found.refused).insert(drawn.name);
    if (problem && !problem->empty() && failed.insert(drawn.name).second) {
      found.mismatches += fmt::format("\ncase {}: {} {}", seed, drawn.name, *problem);
    }
    done += problem ? 1 : 0;
    found.cases_on_three_axes += problem && mesh.ndim() == 3 ? 1 : 0;
  }
  std::erase_if(found.refused, [&](const auto& name) { return accepted.contains(name); });
  return found;
}

/// Two ranks run `quick` cases, or TESSERA_PROPERTY_CASES. More ranks cost more, and run fewer.
void check_property(const std::vector<OpSampler>& samplers, int64_t quick, const World& world) {
  const int64_t cases = property_cases(quick) * 4 / (world.size() * world.size());
  const auto found = survey(samplers, cases, world);
  CHECK_EQ(found.mismatches, std::string());
  if (world.rank() == 0) {
    MESSAGE(fmt::format("{} cases agree on {} ranks, {} of them on three axes", cases, world.size(),
                        found.cases_on_three_axes));
  }
}

/// The gradients of a sampler's results become its results.
OpSampler differentiated(const OpSampler& sampler) {
  return [sampler](Draw& draw) {
    auto drawn = sampler(draw);
    drawn.computation = [inner = drawn.computation](const Tensors& inputs) {
      Tensors variables = inputs;
      std::erase_if(variables, [](const auto& input) { return !input.requires_grad(); });
      const auto loss = inner(inputs).at(0).sin().sum();
      auto gradients = torch::autograd::grad({loss}, variables, {}, true, /*create_graph=*/true);
      for (auto& gradient : gradients) {
        gradient = gradient.contiguous();
      }
      return gradients;
    };
    return drawn;
  };
}

std::set<std::string> ops_seen;

std::unique_ptr<at::ObserverContext> note_op(const at::RecordFunction& function) {
  const torch::jit::Stack inputs(function.inputs().begin(), function.inputs().end());
  detail::for_each_operand(inputs, [&](const at::Tensor& tensor) {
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
      // Without the copy, autograd would save the tensor in its own history, and leak both.
      value.copy_(value.clone().abs().clamp_max(2) - 1);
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

TEST_SUITE_BEGIN("properties, on any device");

TEST_CASE_RANKS("ops equal one process in values and gradients on any layout", 2, 4, 6, 8) {
  check_property(written_samplers(), 2000, world);
}

TEST_CASE_RANKS("every elementwise overload equals one process", 2, 4) {
  check_property(elementwise_samplers(), 1200, world);
}

TEST_CASE_RANKS("gradients of gradients equal one process", 2, 4) {
  auto samplers = written_samplers();
  std::ranges::transform(samplers, samplers.begin(), differentiated);
  check_property(samplers, 600, world);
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
  check_property({program}, 800, world);
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("properties");

TEST_CASE_RANKS("the samples reach every rule that can run on a CPU", 2) {
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback(note_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  const auto written = survey(written_samplers(), 2500, world);
  CHECK_EQ(written.mismatches + survey(elementwise_samplers(), 2500, world).mismatches,
           std::string());
  CHECK_EQ(fmt::format("{}", fmt::join(written.refused, "\n")), std::string());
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
  // Each rank would sum its own part of the dim, and the parts of a product would not be added.
  register_rule("aten::cumsum", Rule::elementwise());
  register_rule("aten::mv", Rule("mk,k->m").reduces(ReduceOp::Max));
  const auto mismatches = survey(written_samplers(), 2000, world).mismatches;
  CHECK(mismatches.find("cumsum") != std::string::npos);
  CHECK(mismatches.find(".mv(") != std::string::npos);
  // Each rank would add the bias.
  register_rule("aten::addmm", Rule("mn,mk,kn->mn"));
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
