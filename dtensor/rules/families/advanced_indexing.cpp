#include <ATen/ATen.h>

#include <tessera/dtensor/rules/indices.h>
#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

/// How a list of index tensors arranges dims, as in NumPy's advanced indexing.
struct AdvancedIndex {
  /// With `keeps_cuts`, an indexed dim that is sharded may stay so.
  AdvancedIndex(const OpCall& call, bool keeps_cuts) {
    const auto self = call.tensor();
    const auto lists = listed_indices(call);
    Sizes indexed;
    Sizes shape;
    for (const auto& operand : lists) {
      const auto index = operand.tensor;
      // A mask picks as many elements as it has true, which differs from rank to rank.
      is_supported = is_supported && index.element_size() > 1 && operand.element < self.dim();
      indexed.push_back(operand.element);
      shape = is_supported ? at::infer_size(shape, index.sizes()) : shape;
    }
    if (is_supported = is_supported && !lists.empty(); !is_supported) {
      return;
    }
    const auto picked = index_labels(std::ssize(shape));
    for (const auto& operand : lists) {
      label_operand(rule, operand, broadcast_labels(operand.tensor, picked, shape));
    }
    target = label_dims(self.dim(), indexed);
    for (int dim = 0; dim < self.dim(); ++dim) {
      if (target[dim].id >= 0) {
        result.push_back(target[dim]);
        result_sizes.push_back(self.size(dim));
      } else if (keeps_cuts && call.is_cut("self", {dim})) {
        target[dim] = {dim};
        cut_dims.push_back(dim);
      }
    }
    rule.input("self", target);
    const int64_t start = indexed.back() - indexed[0] < std::ssize(indexed) ? indexed[0] : 0;
    dims_after = std::ssize(result) - start;
    result.insert(result.begin() + start, picked.begin(), picked.end());
    result_sizes.insert(result_sizes.begin() + start, shape.begin(), shape.end());
  }

  bool is_supported = true;
  Rule rule;
  Labels target;
  Labels result;
  Sizes result_sizes;
  /// The indexed dims that are cut.
  Sizes cut_dims;
  /// How many dims of the result follow those of the indices.
  int64_t dims_after = 0;
};

/// Turns global indices into positions in this rank's shard. Returns a mask of the result's
/// elements that other ranks hold.
at::Tensor localize_indices(OpCall& local, const Sizes& cut_dims, int64_t dims_after) {
  auto indices = local["indices"].toList().copy();
  at::Tensor foreign;
  for (const int64_t dim : cut_dims) {
    const auto index = indices.get(dim).toTensor().to(local.tensor().device(), at::kLong);
    const int64_t size = global_sizes(local, "self")[dim];
    const auto from_front = at::where(index.lt(0) & index.ge(-size), index + size, index);
    const auto positions = local_positions(local, "self", dim, from_front);
    foreign = foreign.defined() ? foreign | positions.lt(0) : positions.lt(0);
    indices.set(dim, positions.clamp_min(0));
  }
  local.set("indices", indices);
  auto shape = foreign.sizes().vec();
  shape.resize(shape.size() + dims_after, 1);
  return foreign.reshape(shape);
}

Rule advanced_index(const OpCall& call) {
  AdvancedIndex index(call, /*keeps_cuts=*/true);
  if (!index.is_supported) {
    return Rule("->");
  }
  auto& rule = index.rule.output(index.result).linear_in("self");
  if (!index.cut_dims.empty()) {
    rule.needs_elements().locally([cut = index.cut_dims, after = index.dims_after](OpCall& local) {
      const auto foreign = localize_indices(local, cut, after);
      local.run()[0].masked_fill_(foreign, 0);
    });
  }
  return rule;
}

/// Whether the call is `x[mask] = value`.
bool fills_by_mask(const OpCall& call) {
  const auto self = call.tensor();
  const auto values = call.tensor("values");
  const auto lists = listed_indices(call);
  if (lists.size() != 1 || call.flag("accumulate") || values.dim() > 0 ||
      values.scalar_type() != self.scalar_type()) {
    return false;
  }
  const auto& [argument, first, mask] = lists[0];
  return mask.scalar_type() == at::kBool && first + mask.dim() <= self.dim() &&
         mask.sizes() == self.sizes().slice(first, mask.dim());
}

Tensors fill_by_mask(OpCall& call, Rule::Reduce /*reduced*/) {
  const auto self = call.tensor();
  const auto index = listed_indices(call)[0];
  auto shape = index.tensor.sizes().vec();
  shape.resize(self.dim() - index.element, 1);
  return {at::where(index.tensor.to(self.device()).reshape(shape), call.tensor("values"), self)};
}

Rule index_put(const OpCall& call) {
  if (fills_by_mask(call)) {
    return Rule::composed(fill_by_mask).keeps_memory_order();
  }
  const bool accumulates = call.flag("accumulate");
  AdvancedIndex index(call, /*keeps_cuts=*/accumulates);
  if (!index.is_supported) {
    return Rule("->");
  }
  auto& rule = index.rule.output(index.target).keeps_memory_order();
  if (accumulates) {
    rule.adds("self").linear_in("values");
  } else {
    // Without a sum, the last write wins, so one rank must see all the indices.
    std::ranges::replace_if(
        index.result, [](Label label) { return label.id >= kIndexLabel; }, Label{});
    for (const auto& operand : listed_indices(call)) {
      label_operand(rule, operand, {});
    }
  }
  if (!index.cut_dims.empty()) {
    rule.locally([cut = index.cut_dims, after = index.dims_after](OpCall& local) {
      const auto foreign = localize_indices(local, cut, after);
      local.set("values", local.tensor("values").to(foreign.device()).masked_fill(foreign, 0));
      run_unless_empty(local);
    });
  }
  return rule.input("values",
                    broadcast_labels(call.tensor("values"), index.result, index.result_sizes));
}

}  // namespace

void add_advanced_indexing_rules(RuleTable& rule) {
  rule("index _unsafe_index", advanced_index);
  rule("index_put _index_put_impl _unsafe_index_put", index_put);
}

}  // namespace tessera::detail
