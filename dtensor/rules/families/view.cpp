#include <ATen/ATen.h>
#include <ATen/InferSize.h>

#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

Rule reshaping(const OpCall& call, const Sizes& sizes) {
  return carrying(
      Rule("->").copies(), [from = call.tensor().sizes().vec(), sizes](const AxisStates& states) {
        const auto cut = states[0].is_cut() ? reshape_cut(states[0], from, sizes) : std::nullopt;
        return cut ? std::optional(AxisStates{*cut}) : std::nullopt;
      });
}

Rule view(const OpCall& call) {
  if (call.has("dtype")) {
    const bool same_width =
        c10::elementSize(call["dtype"].toScalarType()) == call.tensor().itemsize();
    return Rule(same_width ? "*->*" : "*_->*_");
  }
  const auto sizes = at::infer_size(call.integers("size"), call.tensor().numel());
  auto rule = reshaping(call, sizes).sized_by("size", sizes);
  if (call.has("stride")) {
    rule.locally(
        [](OpCall& local) { local.finish({local.tensor().view(local.integers("size"))}); });
  }
  return rule;
}

/// The rule of a view that keeps one index of each of `dims`, and drops those dims. If one is
/// sharded, the rank with that index holds the whole result, which counts as sharded along dim 0.
Rule dropping(const OpCall& call, const Sizes& dims, const Rule::Kernel& kernel) {
  const auto self = call.tensor();
  Labels kept = label_dims(self.dim(), dims);
  std::erase_if(kept, [](Label label) { return label.id < 0; });
  Rule rule = Rule().input("self", label_dims(self.dim(), dims)).output(kept).copies();
  if (kept.empty()) {
    return rule;
  }
  const int64_t index = call.has("index") ? call["index"].toInt() : 0;
  return carrying(rule.locally(kernel),
                  [dims, index, size = self.size(kept[0].id)](
                      const AxisStates& states) -> std::optional<AxisStates> {
                    const auto& state = states[0];
                    if (!state.is_cut() || std::ranges::count(dims, state.dim) == 0) {
                      return std::nullopt;
                    }
                    const int64_t owner =
                        state.owners.owner_of((index + state.owners.size()) % state.owners.size());
                    return AxisStates{AxisState::cut(0, Owners({{size, owner}}))};
                  });
}

/// The empty result of a rank that does not hold the chosen index.
at::Tensor nothing_without(const at::Tensor& local, const Sizes& dims) {
  Sizes sizes;
  for (const auto& label : label_dims(local.dim(), dims)) {
    if (label.id >= 0) {
      sizes.push_back(sizes.empty() ? 0 : local.size(label.id));
    }
  }
  return local.new_empty(sizes);
}

Rule squeeze(const OpCall& call) {
  const auto self = call.tensor();
  auto dims = call.has("dim") ? call.dims("dim", self.dim()) : all_dims(self.dim());
  std::erase_if(dims, [&](int64_t dim) { return self.dim() == 0 || self.size(dim) != 1; });
  return dropping(call, dims, [dims](OpCall& local) {
    const auto shard = local.tensor();
    const bool holds = std::ranges::all_of(dims, [&](auto dim) { return shard.size(dim) == 1; });
    local.finish({holds ? shard.squeeze(dims) : nothing_without(shard, dims)});
  });
}

Rule select(const OpCall& call) {
  const int64_t dim = call.dim(call.tensor().dim());
  const int64_t given = call["index"].toInt();
  const int64_t index = given < 0 ? given + call.tensor().size(dim) : given;
  return dropping(call, {dim}, [dim, index](OpCall& local) {
    const auto& held = held_region(local, "self")[dim];
    const int64_t position = count(held, index);
    local.finish({count(held, index + 1) > position ? local.tensor().select(dim, position)
                                                    : nothing_without(local.tensor(), {dim})});
  });
}

/// The rule of an op whose results are ranges of one dim. If that dim is sharded, each rank keeps
/// what it holds of each range.
Rule ranges(const OpCall& call, int64_t dim, const std::vector<Interval>& parts) {
  const auto labels = label_dims(call.tensor().dim(), {dim});
  Rule rule = Rule().input("self", labels).copies();
  for (size_t part = 0; part < parts.size(); ++part) {
    rule.output(labels);
  }
  rule = carrying(rule, [dim, parts](const AxisStates& states) {
    AxisStates outputs;
    for (const auto& part : parts) {
      outputs.push_back(AxisState::cut(dim, states[0].owners.sliced(part.begin, part.end)));
    }
    return states[0].cuts(dim) ? std::optional(outputs) : std::nullopt;
  });
  return rule.locally([dim, parts](OpCall& local) {
    const auto& held = held_region(local, "self")[dim];
    Tensors results;
    for (const auto& part : parts) {
      results.push_back(local.tensor().slice(dim, count(held, part.begin), count(held, part.end)));
    }
    local.finish(results);
  });
}

Rule slice(const OpCall& call) {
  const auto self = call.tensor();
  const int64_t dim = call.dim(self.dim());
  if (call["step"].toInt() != 1 || !call.is_cut("self", {dim})) {
    const auto labels = label_dims(self.dim(), {dim});
    return Rule().input("self", labels).output(labels).copies();
  }
  return ranges(call, dim, {slice_bounds(call, self.size(dim))});
}

Rule split_up(const OpCall& call) {
  const int64_t dim = call.dim(call.tensor().dim());
  const int64_t size = call.tensor().size(dim);
  std::vector<Interval> parts;
  int64_t begin = 0;
  for (const int64_t length : call.integers("split_sizes")) {
    parts.push_back({begin, begin + length});
    begin += length;
  }
  for (const int64_t length : call.integers("split_size")) {
    for (; parts.empty() || (begin < size && length > 0); begin += length) {
      parts.push_back({begin, std::min(begin + length, size)});
    }
  }
  return ranges(call, dim, parts);
}

/// The result's dim i is the operand's dim `order[i]`, or a new one where that is -1.
Rule reordering(const OpCall& call, const Sizes& order) {
  Labels result;
  for (const int64_t dim : order) {
    result.push_back({static_cast<int>(dim)});
  }
  Labels operand(call.tensor().dim());
  for (const auto& label : result) {
    if (label.id >= 0) {
      operand.at(label.id) = label;
    }
  }
  return Rule().input("self", operand).output(result).copies();
}

Rule transpose(const OpCall& call) {
  auto order = all_dims(call.tensor().dim());
  if (order.size() > 1 && call.has("dim0")) {
    std::swap(order[call.dims("dim0", std::ssize(order))[0]],
              order[call.dims("dim1", std::ssize(order))[0]]);
  } else {
    std::ranges::reverse(order);
  }
  return reordering(call, order);
}

Rule unsqueeze(const OpCall& call) {
  auto order = all_dims(call.tensor().dim());
  order.insert(order.begin() + call.dim(std::ssize(order) + 1), -1);
  return reordering(call, order);
}

Rule expand(const OpCall& call) {
  const auto self = call.tensor();
  auto sizes = call.integers("size");
  Sizes order(sizes.size(), -1);
  const int64_t added = std::ssize(sizes) - self.dim();
  for (int64_t dim = 0; added >= 0 && dim < self.dim(); ++dim) {
    auto& size = sizes[added + dim];
    size = size == -1 ? self.size(dim) : size;
    order[added + dim] = size == self.size(dim) ? dim : -1;
  }
  return reordering(call, order).sized_by("size", sizes);
}

Rule unbind(const OpCall& call) {
  const int64_t dim = call.dim(call.tensor().dim());
  auto labels = label_dims(call.tensor().dim(), {dim});
  Rule rule = Rule().input("self", labels).copies();
  labels.erase(labels.begin() + dim);
  for (int64_t index = 0; index < call.tensor().size(dim); ++index) {
    rule.output(labels);
  }
  return rule;
}

Rule diagonal(const OpCall& call) {
  auto order = all_dims(call.tensor().dim());
  std::erase(order, call.dims("dim1", call.tensor().dim())[0]);
  std::erase(order, call.dims("dim2", call.tensor().dim())[0]);
  return reordering(call, order);
}

Rule unfold(const OpCall& call) {
  auto order = all_dims(call.tensor().dim());
  std::ranges::replace(order, call.dims("dimension", std::ssize(order))[0], -1);
  return reordering(call, order);
}

}  // namespace

Interval slice_bounds(const OpCall& call, int64_t size) {
  const auto bound = [&](const char* name, int64_t fallback) {
    const int64_t value = call.has(name) ? call[name].toInt() : fallback;
    return std::clamp<int64_t>(value < 0 ? value + size : value, 0, size);
  };
  return {bound("start", 0), std::max(bound("start", 0), bound("end", size))};
}

void add_view_rules(RuleTable& rule) {
  rule("alias detach lift_fresh", "*->*").copies();
  rule("_conj _neg_view view_as_real", "*->*").linear_in("self");
  rule("view_as_complex", "*_->*").locally([](OpCall& local) {
    // The op checks strides, which mean nothing in an empty shard.
    if (const auto shard = local.tensor(); shard.numel() == 0) {
      local.set("self", shard.new_empty(shard.sizes()));
    }
    local.run();
  });
  rule("as_strided", "->").locally([](OpCall& local) {
    // A shard need not start where its memory does.
    if (local.has("storage_offset")) {
      local.set("storage_offset",
                local["storage_offset"].toInt() + local.tensor().storage_offset());
    }
    local.run();
  });
  rule("view _unsafe_view _reshape_alias", view);
  rule("squeeze", squeeze);
  rule("unsqueeze", unsqueeze);
  rule("t transpose", transpose);
  rule("permute",
       [](const OpCall& call) { return reordering(call, call.dims("dims", call.tensor().dim())); });
  rule("expand", expand);
  rule("select", select);
  rule("slice", slice);
  rule("split split_with_sizes unsafe_split unsafe_split_with_sizes", split_up);
  rule("unbind", unbind);
  rule("diagonal", diagonal);
  rule("unfold", unfold);
}

}  // namespace tessera::detail
