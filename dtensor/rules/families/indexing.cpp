#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

/// Labels of index dims, apart from those of the indexed tensor.
constexpr int kIndexLabel = 100;

Labels index_labels(int64_t ndim) {
  auto labels = label_dims(ndim);
  for (auto& label : labels) {
    label.id += kIndexLabel;
  }
  return labels;
}

/// A mask over an index, shaped to broadcast along `dim` of a tensor with `ndim` dims.
at::Tensor along(const at::Tensor& mask, int64_t dim, int64_t ndim) {
  Sizes shape(ndim, 1);
  shape[dim] = mask.numel();
  return mask.view(shape);
}

/// Looks up a table that is cut along the indexed dim. A rank gives zeros for others' indices.
Rule::Kernel masked_lookup(const char* table, const char* index, int64_t dim) {
  return [=](OpCall& local) {
    const auto positions = local_positions(local.tensor(index), held_region(local, table)[dim],
                                           global_sizes(local, table)[dim]);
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
    // The others' results are contiguous.
    return base_name(call.schema().name()) == "index_fill" ? rule.keeps_memory_order() : rule;
  };
}

Rule index_add(const OpCall& call) {
  const int64_t ndim = call.tensor().dim();
  if (ndim == 0 || call.tensor("source").dim() != ndim) {
    return Rule("->");
  }
  const int64_t dim = call.dim(ndim);
  auto source = label_dims(ndim);
  source[dim] = {kIndexLabel};
  Rule rule = Rule().input("self", label_dims(ndim)).input("index", {{kIndexLabel}});
  rule.input("source", source).output(label_dims(ndim)).adds("self").linear_in("source");
  if (!call.is_cut("self", {dim})) {
    return rule;
  }
  return rule.locally([dim, ndim](OpCall& local) {
    const auto positions = local_positions(local.tensor("index"), held_region(local, "self")[dim],
                                           global_sizes(local, "self")[dim]);
    const int64_t usable = local.tensor().size(dim) > 0 ? positions.numel() : 0;
    const auto own = local.tensor("source").masked_fill(along(positions.lt(0), dim, ndim), 0);
    local.set("index", positions.view(-1).clamp_min(0).narrow(0, 0, usable));
    local.set("source", own.narrow(dim, 0, usable));
    local.run();
  });
}

/// How a list of index tensors arranges dims, as in NumPy's advanced indexing.
struct AdvancedIndex {
  explicit AdvancedIndex(const OpCall& call) {
    const auto self = call.tensor();
    Sizes indexed;
    Sizes shape;
    std::vector<Operand> lists = operands_of(call);
    std::erase_if(lists, [](const Operand& operand) { return operand.element < 0; });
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
    rule.input("self", target);
    for (const auto& label : target) {
      if (label.id >= 0) {
        result.push_back(label);
        result_sizes.push_back(self.size(label.id));
      }
    }
    const int64_t start = indexed.back() - indexed[0] < std::ssize(indexed) ? indexed[0] : 0;
    result.insert(result.begin() + start, picked.begin(), picked.end());
    result_sizes.insert(result_sizes.begin() + start, shape.begin(), shape.end());
  }

  bool is_supported = true;
  Rule rule;
  Labels target;
  Labels result;
  Sizes result_sizes;
};

Rule advanced_index(const OpCall& call) {
  AdvancedIndex index(call);
  return index.is_supported ? index.rule.output(index.result).linear_in("self") : Rule("->");
}

Rule index_put(const OpCall& call) {
  AdvancedIndex index(call);
  if (!index.is_supported) {
    return Rule("->");
  }
  auto& rule = index.rule.output(index.target).keeps_memory_order();
  if (call.flag("accumulate")) {
    rule.adds("self").linear_in("values");
  } else {
    // Without a sum, the last write wins, so one rank must see all the indices.
    std::ranges::replace_if(
        index.result, [](Label label) { return label.id >= kIndexLabel; }, Label{});
    for (const auto& operand : operands_of(call)) {
      if (operand.element >= 0) {
        label_operand(rule, operand, {});
      }
    }
  }
  return rule.input("values",
                    broadcast_labels(call.tensor("values"), index.result, index.result_sizes));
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
  rule("scatter scatter_add scatter_reduce", writing_along("self index src"));
  rule("index_copy index_fill index_reduce", writing_along("self source"));
  rule("index_add", index_add);
  rule("index _unsafe_index", advanced_index);
  rule("index_put _index_put_impl _unsafe_index_put", index_put);
  rule("bucketize",
       [](const OpCall& call) { return Rule(call["self"].isTensor() ? "*,_->*" : "_->"); });
}

}  // namespace tessera::detail
