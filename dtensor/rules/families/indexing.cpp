#include <ATen/ATen.h>

#include <tessera/dtensor/rules/indices.h>
#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

/// A mask over an index, shaped to broadcast along `dim` of a tensor with `ndim` dims.
at::Tensor along(const at::Tensor& mask, int64_t dim, int64_t ndim) {
  Sizes shape(ndim, 1);
  shape[dim] = mask.numel();
  return mask.view(shape);
}

/// Looks up a table that is sharded along the indexed dim. A rank gives zeros for the indices that
/// it does not hold, so the result is a Partial sum.
Rule::Kernel masked_lookup(const char* table, const char* index, int64_t dim) {
  return [=](OpCall& local) {
    const auto positions = local_positions(local, table, dim, local.tensor(index));
    const bool picks_slices = local.schema().name() == "aten::index_select";
    const int64_t ndim = local.tensor(table).dim();
    local.set(index, positions.clamp_min(0));
    auto result = local.run()[0];
    auto foreign = picks_slices ? along(positions.lt(0), dim, ndim) : positions.lt(0);
    result.masked_fill_(foreign.dim() < result.dim() ? foreign.unsqueeze(-1) : foreign, 0);
  };
}

Rule looking_up(const OpCall& call, Rule rule, const char* table, const char* index, int64_t dim) {
  rule.linear_in(table).needs_elements();
  return call.is_cut(table, {dim}) ? rule.locally(masked_lookup(table, index, dim)) : rule;
}

Rule index_select(const OpCall& call) {
  const int64_t ndim = call.tensor().dim();
  if (ndim == 0) {
    return Rule("->");
  }
  const int64_t dim = call.dim(ndim);
  auto result = label_dims(ndim);
  result[dim] = {kIndexLabel};
  const auto rule =
      Rule().input("self", label_dims(ndim)).input("index", {{kIndexLabel}}).output(result);
  return looking_up(call, rule, "self", "index", dim);
}

Rule gather(const OpCall& call) {
  const int64_t ndim = call.tensor().dim();
  if (ndim == 0 || call.tensor("index").dim() != ndim) {
    return Rule("->");
  }
  const int64_t dim = call.dim(ndim);
  auto picked = label_dims(ndim);
  picked[dim] = {kIndexLabel};
  const auto rule = Rule().input("self", label_dims(ndim)).input("index", picked).output(picked);
  return looking_up(call, rule, "self", "index", dim);
}

/// Writes along one dim, which stays whole. The index of `index_copy` and its kin is 1-D.
RuleFunction writing_along(const char* names) {
  return [names](const OpCall& call) {
    const auto labels = label_dims(call.tensor().dim(), {call.dim(call.tensor().dim())});
    Rule rule = Rule().input(names, labels).output(labels);
    // Only `index_fill` keeps its operand's memory order. The other ops' results are contiguous.
    return base_name(call.schema().name()) == "index_fill" ? rule.keeps_memory_order() : rule;
  };
}

/// Adds `source` at `index` along one dim. If that dim is sharded, a rank adds zeros for the
/// indices that it does not hold.
RuleFunction adding_along(const char* source, bool has_flat_index) {
  return [=](const OpCall& call) {
    const int64_t ndim = call.tensor().dim();
    if (ndim == 0 || call.tensor(source).dim() != ndim ||
        (!has_flat_index && call.tensor("index").dim() != ndim)) {
      return Rule("->");
    }
    const int64_t dim = call.dim(ndim);
    const bool is_cut = call.is_cut("self", {dim});
    const auto target = label_dims(ndim, is_cut ? Sizes{} : Sizes{dim});
    auto added = target;
    // A 0-dim index has no dim to be cut with the source's.
    added[dim] = call.tensor("index").dim() > 0 ? Label{kIndexLabel} : Label{};
    Rule rule = Rule().input("self", target).input(source, added).output(target);
    rule.input("index", has_flat_index ? Labels{added[dim]} : added).adds("self").linear_in(source);
    if (!is_cut) {
      return rule;
    }
    return rule.locally([=](OpCall& local) {
      const auto positions = local_positions(local, "self", dim, local.tensor("index"));
      auto values = local.tensor(source);
      for (int64_t other = 0; !has_flat_index && other < ndim; ++other) {
        values = values.narrow(other, 0, positions.size(other));
      }
      const auto foreign = has_flat_index ? along(positions.lt(0), dim, ndim) : positions.lt(0);
      local.set("index", positions.clamp_min(0));
      local.set(source, values.masked_fill(foreign, 0));
      run_unless_empty(local);
    });
  };
}

Rule embedding_backward(const OpCall& call) {
  // Scaling by frequency counts each index over the whole batch.
  const bool counts = call.flag("scale_grad_by_freq");
  auto gradient =
      counts ? Labels(call.tensor("indices").dim()) : index_labels(call.tensor("indices").dim());
  Rule rule = Rule().input("indices", gradient).output({{}, {0}});
  gradient.push_back({0});
  return rule.input("grad_output", gradient).linear_in("grad_output").needs_elements();
}

}  // namespace

void add_indexing_rules(RuleTable& rule) {
  rule("embedding", [](const OpCall& call) {
    return looking_up(call, Rule("vd,*->*d"), "weight", "indices", 0);
  });
  rule("embedding_dense_backward", embedding_backward);
  rule("index_select", index_select);
  rule("gather", gather);
  rule("scatter scatter_reduce", writing_along("self index src"));
  rule("index_copy index_fill index_reduce", writing_along("self source"));
  rule("index_add", adding_along("source", /*has_flat_index=*/true));
  rule("scatter_add", adding_along("src", /*has_flat_index=*/false));
  rule("bucketize",
       [](const OpCall& call) { return Rule(call["self"].isTensor() ? "*,_->*" : "_->"); });
}

}  // namespace tessera::detail
