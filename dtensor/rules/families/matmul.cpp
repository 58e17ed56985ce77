#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/memory_meter.h>

namespace tessera::detail {
namespace {

/// A product whose result, labelled `result`, is added to a broadcast `self`.
RuleFunction plus_self(const char* equation, const Labels& result) {
  return [=](const OpCall& call) {
    const auto operands = call.operands();
    const auto left = call.tensor(operands.at(1));
    const auto right = call.tensor(operands.at(2));
    Sizes sizes;
    for (const auto& label : result) {
      sizes.push_back(label.id == 'b'   ? left.size(0)
                      : label.id == 'm' ? left.size(-2)
                                        : right.size(-1));
    }
    return Rule(equation)
        .input("self", broadcast_labels(call.tensor(), result, sizes))
        .adds("self")
        .needs_elements()
        .linear_in_each();
  };
}

/// On AMD processors with AVX-512, MKL takes a slower path than oneDNN. The choice follows the
/// processor and not a timing, so that the replicas on a host compute the same bits.
bool prefers_onednn() {
  const char* variable = std::getenv("TESSERA_MATMUL");
  if (const std::string_view asked = variable != nullptr ? variable : ""; !asked.empty()) {
    TESSERA_CHECK(asked == "onednn" || asked == "blas",
                  "TESSERA_MATMUL must be onednn or blas, not \"{}\".", asked);
    return asked == "onednn";
  }
#if defined(__x86_64__)
  return at::hasMKLDNN() && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

void multiply_with_onednn(OpCall& call) {
  static const auto linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const auto left = call.tensor();
  const auto right = call.tensor("mat2");
  if (left.numel() == 0 || right.numel() == 0 || left.size(1) != right.size(0) ||
      !right.is_non_overlapping_and_dense() || skips_values) {
    call.run();
    return;
  }
  torch::jit::Stack stack{
      left, right.t(), c10::IValue(), "none", c10::List<std::optional<at::Scalar>>(), ""};
  linear.callBoxed(&stack);
  call.finish({stack[0].toTensor()});
}

Rule matrix_product(const OpCall& call) {
  // Below this many elements in each operand, setting up a oneDNN primitive costs more than it
  // saves.
  constexpr int64_t kSmallestForOneDnn = 1 << 13;
  const auto suits = [](const at::Tensor& operand) {
    return operand.is_cpu() && operand.scalar_type() == at::kFloat && operand.dim() == 2 &&
           operand.numel() >= kSmallestForOneDnn && !operand.is_neg();
  };
  Rule rule = Rule("mk,kn->mn").linear_in_each();
  const bool switches = !call.has("out_dtype") && suits(call.tensor()) &&
                        suits(call.tensor("mat2")) && prefers_onednn();
  return switches ? rule.locally(multiply_with_onednn) : rule;
}

}  // namespace

void add_matmul_rules(RuleTable& rule) {
  rule("mm", matrix_product);
  rule("bmm", "bmk,bkn->bmn").linear_in_each();
  rule("mv", "mk,k->m").linear_in_each();
  rule("dot vdot", "k,k->").linear_in_each();
  rule("addmm", plus_self(",mk,kn->mn", {{'m'}, {'n'}}));
  rule("addmv", plus_self(",mk,k->m", {{'m'}}));
  rule("baddbmm", plus_self(",bmk,bkn->bmn", {{'b'}, {'m'}, {'n'}}));
  rule("addbmm", plus_self(",bmk,bkn->mn", {{'m'}, {'n'}}));
  rule("addr", [](const OpCall& call) {
    const Sizes sizes{call.tensor("vec1").numel(), call.tensor("vec2").numel()};
    return Rule(",m,n->mn").input("self", broadcast_labels(call.tensor(), {{'m'}, {'n'}}, sizes));
  });
}

}  // namespace tessera::detail
