#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/error.h>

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
    TESSERA_CHECK(!call.schema().is_mutable() || call.tensor().sizes() == sizes,
                  "{}: a distributed tensor cannot be resized from {} to {}.", call.schema().name(),
                  call.tensor().sizes().vec(), sizes);
    return Rule(equation)
        .input("self", broadcast_labels(call.tensor(), result, sizes))
        .adds("self")
        .needs_elements()
        .linear_in_each();
  };
}

/// Whether the product sums over a sharded dim: the contracted one, or the batch of `addbmm`.
bool contracts_a_cut(const OpCall& call) {
  const auto layouts = BoundCall::of(call).layouts.last(2);
  const auto is_cut = [&](size_t operand, int64_t from_end) {
    const int64_t ndim = std::ssize(layouts[operand].sizes);
    return ndim > 0 && !layouts[operand].cuts_of(std::max<int64_t>(ndim - from_end, 0)).empty();
  };
  const bool sums_batch = base_name(call.schema().name()) == "addbmm";
  return is_cut(0, 1) || is_cut(1, 2) || (sums_batch && (is_cut(0, 3) || is_cut(1, 3)));
}

RuleFunction product_of(const char* equation) {
  return [equation](const OpCall& /*call*/) { return Rule(equation).linear_in_each(); };
}

}  // namespace

void add_matmul_rules(RuleTable& rule) {
  const auto product = [&](std::string_view names, RuleFunction function) {
    rule(names, rounding_once(std::move(function), contracts_a_cut));
  };
  product("mm", product_of("mk,kn->mn"));
  product("bmm", product_of("bmk,bkn->bmn"));
  product("mv", product_of("mk,k->m"));
  product("dot vdot", product_of("k,k->"));
  product("addmm", plus_self(",mk,kn->mn", {{'m'}, {'n'}}));
  product("addmv", plus_self(",mk,k->m", {{'m'}}));
  product("baddbmm", plus_self(",bmk,bkn->bmn", {{'b'}, {'m'}, {'n'}}));
  product("addbmm", plus_self(",bmk,bkn->mn", {{'m'}, {'n'}}));
  rule("_euclidean_dist _cdist_forward", "*m_,*n_->*mn").needs_elements();
  rule("_cdist_backward", "*mn,*m_,*n_,*mn->*m_").needs_elements();
  rule("addr", [](const OpCall& call) {
    const Sizes sizes{call.tensor("vec1").numel(), call.tensor("vec2").numel()};
    return Rule(",m,n->mn").input("self", broadcast_labels(call.tensor(), {{'m'}, {'n'}}, sizes));
  });
}

}  // namespace tessera::detail
