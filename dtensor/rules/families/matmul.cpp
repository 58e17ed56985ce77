#include <ATen/ATen.h>

#include <tessera/dtensor/rules/cpu_product.h>
#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

/// A product whose result, labelled `result`, is added to a broadcast `self`.
RuleFunction plus_self(const char* equation, const Labels& result) {
  return [=](const OpCall& call) {
    const auto operands = operands_of(call);
    const auto left = operands.at(1).tensor;
    const auto right = operands.at(2).tensor;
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

}  // namespace

void add_matmul_rules(RuleTable& rule) {
  rule("mm", [](const OpCall& call) {
    return Rule("mk,kn->mn").linear_in_each().locally(faster_product(call));
  });
  rule("bmm", [](const OpCall& call) {
    return Rule("bmk,bkn->bmn").linear_in_each().locally(faster_product(call));
  });
  rule("mv", "mk,k->m").linear_in_each();
  rule("dot vdot",
       rounding_once([](const OpCall& /*call*/) { return Rule("k,k->").linear_in_each(); }));
  rule("_euclidean_dist _cdist_forward", "*m_,*n_->*mn").needs_elements();
  rule("_cdist_backward", "*mn,*m_,*n_,*mn->*m_").needs_elements();
  rule("addmm", [](const OpCall& call) {
    return plus_self(",mk,kn->mn", {{'m'}, {'n'}})(call).locally(faster_product(call));
  });
  rule("addmv", plus_self(",mk,k->m", {{'m'}}));
  rule("baddbmm", plus_self(",bmk,bkn->bmn", {{'b'}, {'m'}, {'n'}}));
  rule("addbmm", plus_self(",bmk,bkn->mn", {{'m'}, {'n'}}));
  rule("addr", [](const OpCall& call) {
    const Sizes sizes{call.tensor("vec1").numel(), call.tensor("vec2").numel()};
    return Rule(",m,n->mn").input("self", broadcast_labels(call.tensor(), {{'m'}, {'n'}}, sizes));
  });
}

}  // namespace tessera::detail
