#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

/// The operands and the result are sharded alike. The dims in `whole` must not be sharded.
Rule alike_except(const char* names, int64_t ndim, const Sizes& whole) {
  const auto labels = label_dims(ndim, whole);
  return Rule().input(names, labels).output(labels);
}

/// For an op with one operand that is sharded along one of `dims`: the result is sharded along that
/// dim plus `shift`, with the owner map that `change` gives.
template <typename Change>
Carry changing_cuts(const Sizes& dims, int64_t shift, const Change& change) {
  return [=](const AxisStates& states) -> std::optional<AxisStates> {
    if (!states[0].is_cut() || std::ranges::count(dims, states[0].dim) == 0) {
      return std::nullopt;
    }
    return AxisStates{AxisState::cut(states[0].dim + shift, change(states[0]))};
  };
}

Rule cat(const OpCall& call) {
  const auto tensors = call["tensors"].toTensorVector();
  const int64_t ndim = std::ranges::max_element(tensors, {}, &at::Tensor::dim)->dim();
  // `cat` skips 1-D empty tensors among any others, but a shard can look like one.
  if (std::ranges::any_of(tensors, [&](const auto& tensor) { return tensor.dim() != ndim; })) {
    return Rule("->");
  }
  const int64_t dim = call.dim(ndim);
  return carrying(alike_except("tensors", ndim, {dim}).copies(),
                  [dim](const AxisStates& states) -> std::optional<AxisStates> {
                    std::vector<Owners> pieces;
                    for (const auto& state : states) {
                      if (!state.cuts(dim)) {
                        return std::nullopt;
                      }
                      pieces.push_back(state.owners);
                    }
                    return AxisStates{AxisState::cut(dim, Owners::concatenated(pieces))};
                  });
}

Labels with_new_dim(Labels labels, int64_t dim) {
  labels.insert(labels.begin() + dim, Label{});
  return labels;
}

Rule stack(const OpCall& call) {
  const int64_t ndim = call["tensors"].toTensorList().get(0).dim();
  const auto labels = label_dims(ndim);
  return Rule().input("tensors", labels).output(with_new_dim(labels, call.dim(ndim + 1))).copies();
}

Rule flip(const OpCall& call) {
  const auto dims = call.dims("dims", call.tensor().dim());
  return carrying(
      alike_except("self", call.tensor().dim(), dims).copies().keeps_memory_order(),
      changing_cuts(dims, 0, [](const AxisState& cut) { return cut.owners.reversed(); }));
}

Rule roll(const OpCall& call) {
  const int64_t ndim = call.tensor().dim();
  const auto dims = call.dims("dims", ndim);
  return alike_except("self", ndim, dims.empty() ? all_dims(ndim) : dims).copies();
}

Rule repeat(const OpCall& call) {
  const auto repeats = call.integers("repeats");
  const int64_t ndim = call.tensor().dim();
  const int64_t added = std::ssize(repeats) - ndim;
  return carrying(
      Rule("->").copies(),
      changing_cuts(added < 0 ? Sizes{} : all_dims(ndim), added, [=](const AxisState& cut) {
        return cut.owners.merged(std::max<int64_t>(repeats[cut.dim + added], 0), 1);
      }));
}

Rule pad(const OpCall& call) {
  const auto amounts = call.integers("pad");
  const int64_t ndim = call.tensor().dim();
  Sizes padded;
  for (int64_t side = 0; side < std::ssize(amounts); ++side) {
    if (amounts[side] != 0) {
      padded.push_back(ndim - 1 - side / 2);
    }
  }
  auto rule = alike_except("self", ndim, padded);
  return call["value"].toScalar().equal(0) ? rule.linear_in("self") : rule;
}

/// Extends a slice's owner map to the whole dim: by repeating its pattern where that tiles the dim,
/// as for one or two blocks of a fused projection, and otherwise by stretching its ends.
Owners widened_cut(const Owners& owners, Interval part, int64_t size) {
  if (const int64_t period = part.length() / owners.repeats();
      size % period == 0 && part.begin % period == 0) {
    return Owners(owners.pattern(), size / period);
  }
  return Owners::concatenated(
      std::array{Owners({{part.begin, owners.owner_of(0)}}), owners,
                 Owners({{size - part.end, owners.owner_of(part.length() - 1)}})});
}

Rule slice_backward(const OpCall& call) {
  const auto sizes = call.integers("input_sizes");
  const int64_t dim = call.dim(std::ssize(sizes));
  auto rule = alike_except("grad_output", std::ssize(sizes), {dim})
                  .linear_in("grad_output")
                  .sized_by("input_sizes", sizes);
  const auto part = slice_bounds(call, sizes[dim]);
  if (call["step"].toInt() != 1 || part.length() == 0 || !call.is_cut("grad_output", {dim})) {
    return rule;
  }
  const auto widen = [part, size = sizes[dim]](const AxisState& cut) {
    return widened_cut(cut.owners, part, size);
  };
  return carrying(rule, changing_cuts({dim}, 0, widen)).locally([=](OpCall& local) {
    const int64_t begin = count(held_result(local)[dim], part.begin);
    local.set("start", begin);
    local.set("end", begin + local.tensor("grad_output").size(dim));
    local.run();
  });
}

/// The gradient of a view that dropped `dims` and put any new ones last.
Rule undropping(const OpCall& call, const char* gradient, const Sizes& dims, bool keeps_places) {
  const auto sizes = call.integers("input_sizes");
  const auto result = label_dims(std::ssize(sizes), dims);
  auto labels = result;
  if (!keeps_places) {
    std::erase_if(labels, [](Label label) { return label.id < 0; });
  }
  return Rule()
      .input(gradient, labels)
      .output(result)
      .linear_in(gradient)
      .sized_by("input_sizes", sizes);
}

int64_t original_ndim(const OpCall& call) {
  return std::ssize(call.integers("input_sizes"));
}

/// Lets Partial values through an op that writes `src` into `self`, if their dtypes are the same.
/// Converting each part of a sum separately could change the sum.
Rule overwriting(Rule rule, const OpCall& call) {
  return call.tensor().scalar_type() == call.tensor("src").scalar_type() ? rule.copies() : rule;
}

Rule select_scatter(const OpCall& call) {
  const int64_t dim = call.dim(call.tensor().dim());
  auto labels = label_dims(call.tensor().dim());
  labels.erase(labels.begin() + dim);
  return overwriting(alike_except("self", call.tensor().dim(), {dim}).input("src", labels), call);
}

}  // namespace

void add_copy_rules(RuleTable& rule) {
  rule("cat", cat);
  rule("stack", stack);
  rule("flip", flip);
  rule("roll", roll);
  rule("repeat", repeat);
  rule("constant_pad_nd", pad);
  rule("tril triu", "*__->*__").linear_in("self");
  rule("slice_backward", slice_backward);
  rule("select_backward", [](const OpCall& call) {
    return undropping(call, "grad_output", {call.dim(original_ndim(call))}, false);
  });
  rule("diagonal_backward", [](const OpCall& call) {
    const int64_t ndim = original_ndim(call);
    return undropping(call, "grad_output", {call.dims("dim1", ndim)[0], call.dims("dim2", ndim)[0]},
                      false);
  });
  rule("unfold_backward", [](const OpCall& call) {
    return undropping(call, "grad_in", {call.dim(original_ndim(call))}, true);
  });
  rule("slice_scatter", [](const OpCall& call) {
    const int64_t ndim = call.tensor().dim();
    return overwriting(alike_except("self src", ndim, {call.dim(ndim)}), call);
  });
  rule("select_scatter", select_scatter);
}

}  // namespace tessera::detail
