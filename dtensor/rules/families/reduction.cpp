#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

/// The dims that a call reduces, and whether they stay with size 1.
struct Reduced {
  explicit Reduced(const OpCall& call)
      : self(call.tensor()), dims(call.dims("dim", self.dim())), keep(call.flag("keepdim")) {
    if (dims.empty() || self.dim() == 0) {
      dims = all_dims(self.dim());
    }
    is_cut = call.is_cut("self", dims);
  }

  int64_t count() const {
    int64_t total = 1;
    for (const int64_t dim : dims) {
      total *= self.size(dim);
    }
    return total;
  }

  /// Drops the reduced dims of a result that kept them, unless the call keeps them too.
  at::Tensor shaped(const at::Tensor& kept) const { return keep ? kept : kept.squeeze(dims); }

  /// The rule that runs the op on the shards. With `over_cuts`, reduced dims may be sharded too.
  Rule rule(const OpCall& call, bool over_cuts) const {
    Labels result;
    for (const auto& label : label_dims(self.dim(), dims)) {
      if (label.id >= 0 || keep) {
        result.push_back(label);
      }
    }
    Rule made;
    made.input("self", label_dims(self.dim(), over_cuts ? Sizes{} : dims));
    for (size_t output = 0; output < call.schema().returns().size(); ++output) {
      made.output(result);
    }
    return made;
  }

  at::Tensor self;
  Sizes dims;
  bool keep;
  bool is_cut;
};

using Formula = Tensors (*)(const OpCall& call, const Reduced& over, Rule::Reduce reduced);

/// Runs on the shards while the reduced dims are whole, and otherwise by `formula`.
RuleFunction or_by_formula(Formula formula) {
  return [formula](const OpCall& call) {
    const Reduced over(call);
    // With nothing to reduce, the op's own kernel gives the right value or the right error.
    if (!over.is_cut || over.count() == 0) {
      return over.rule(call, /*over_cuts=*/false).needs_elements();
    }
    return Rule::composed([formula](OpCall& global, Rule::Reduce reduced) {
      return formula(global, Reduced(global), reduced);
    });
  };
}

RuleFunction combining(ReduceOp op) {
  return [op](const OpCall& call) {
    const Reduced over(call);
    auto rule = over.rule(call, /*over_cuts=*/over.count() > 0).reduces(op);
    return op == ReduceOp::Max || op == ReduceOp::Min ? rule.needs_elements() : rule;
  };
}

at::ScalarType result_type(const OpCall& call) {
  return call.has("dtype") ? call["dtype"].toScalarType() : call.tensor().scalar_type();
}

Rule sum(const OpCall& call) {
  auto rule = combining(ReduceOp::Sum)(call);
  return at::isFloatingType(result_type(call)) ? rule.linear_in("self") : rule;
}

bool reduces_a_cut(const OpCall& call) {
  return Reduced(call).is_cut;
}

/// `any` and `all` over an empty list of dims reduce none.
RuleFunction logical(ReduceOp op) {
  return [op](const OpCall& call) {
    return call.has("dim") && call.integers("dim").empty() ? Rule("*->*") : combining(op)(call);
  };
}

Tensors mean(const OpCall& call, const Reduced& over, Rule::Reduce reduced) {
  const auto dtype = result_type(call);
  TORCH_CHECK(!at::isIntegralType(dtype, true), "mean(): the dtype must not be ", dtype);
  const auto total = reduced(over.self.sum(over.dims, over.keep, at::toOpMathType(dtype)));
  return {total.div(over.count()).to(dtype)};
}

template <bool kRoot>
Tensors deviation(const OpCall& call, const Reduced& over, Rule::Reduce reduced) {
  const auto dtype = over.self.scalar_type();
  TORCH_CHECK(!at::isIntegralType(dtype, true), "std and var do not support ", dtype);
  const auto wide = widened(over.self);
  const auto centre = wide.mean(over.dims, true);
  const double correction = call.has("correction") ? call["correction"].toScalar().toDouble() : 1;
  const auto offsets = wide - centre;
  const auto sums = reduced(
      at::stack({offsets.abs().square().sum(over.dims, true), offsets.sum(over.dims, true)}));
  // Subtract the rounding error of the mean, or a constant tensor would have a nonzero variance.
  const auto error = sums[1] / over.count();
  const auto result = over.shaped((at::real(sums[0]) - error.abs() * sums[1].abs()).clamp_min(0)) /
                      std::max(0.0, static_cast<double>(over.count()) - correction);
  Tensors results{(kRoot ? result.sqrt() : result).to(c10::toRealValueType(dtype))};
  if (call.schema().returns().size() == 2) {
    results.push_back(over.shaped(centre).to(dtype));
  }
  return results;
}

Tensors norm(const OpCall& call, const Reduced& over, Rule::Reduce reduced) {
  const char* name = call.has("ord") ? "ord" : "p";
  const double order = call.has(name) ? call[name].toScalar().toDouble() : 2;
  const auto dtype = result_type(call);
  TORCH_CHECK(!at::isIntegralType(dtype, true), "norm(): the dtype must not be ", dtype);
  const auto size = over.self.to(at::toOpMathType(dtype)).abs();
  at::Tensor result;
  if (std::isinf(order)) {
    result = reduced(order > 0 ? size.amax(over.dims, over.keep) : size.amin(over.dims, over.keep));
  } else if (order == 0) {
    result = reduced(size.ne(0).sum(over.dims, over.keep));
  } else {
    result = reduced(size.pow(order).sum(over.dims, over.keep)).pow(1 / order);
  }
  return {result.to(c10::toRealValueType(dtype))};
}

Tensors logsumexp(const OpCall& /*call*/, const Reduced& over, Rule::Reduce reduced) {
  const auto given = over.self.scalar_type();
  const auto dtype =
      at::isIntegralType(given, true) ? at::get_default_dtype_as_scalartype() : given;
  const auto wide = over.self.to(at::toOpMathType(dtype));
  auto peak = reduced(at::real(wide).amax(over.dims, true));
  peak = peak.masked_fill(peak.isinf(), 0);
  return {over.shaped(reduced((wide - peak).exp().sum(over.dims, true)).log() + peak).to(dtype)};
}

/// The extreme values and the first places that hold them. NaN beats any number.
template <ReduceOp kOp>
Tensors extreme(const OpCall& call, const Reduced& over, Rule::Reduce reduced) {
  const auto& self = over.self;
  const auto best =
      reduced(kOp == ReduceOp::Max ? self.amax(over.dims, true) : self.amin(over.dims, true));
  Sizes shape(self.dim(), 1);
  for (const int64_t dim : over.dims) {
    shape[dim] = self.size(dim);
  }
  const auto places = at::arange(over.count(), self.options().dtype(at::kLong)).view(shape);
  const auto holders = at::where(self.eq(best).logical_or(self.isnan()), places, over.count());
  const auto first = reduced(holders.amin(over.dims, over.keep));
  return call.schema().returns().size() == 2 ? Tensors{over.shaped(best), first} : Tensors{first};
}

template <ReduceOp kOp>
Rule max_or_min(const OpCall& call) {
  return call.has("dim") ? or_by_formula(extreme<kOp>)(call) : combining(kOp)(call);
}

Tensors both_extremes(const OpCall& /*call*/, const Reduced& over, Rule::Reduce reduced) {
  return {reduced(over.self.amin(over.dims, over.keep)),
          reduced(over.self.amax(over.dims, over.keep))};
}

}  // namespace

void add_reduction_rules(RuleTable& rule) {
  rule("sum", rounding_once(sum, reduces_a_cut));
  rule("nansum", rounding_once(combining(ReduceOp::Sum), reduces_a_cut));
  rule("count_nonzero", combining(ReduceOp::Sum));
  rule("prod", combining(ReduceOp::Product));
  rule("amax _is_any_true", combining(ReduceOp::Max));
  rule("amin _is_all_true", combining(ReduceOp::Min));
  rule("any", logical(ReduceOp::Max));
  rule("all", logical(ReduceOp::Min));
  rule("max", max_or_min<ReduceOp::Max>);
  rule("min", max_or_min<ReduceOp::Min>);
  rule("argmax", or_by_formula(extreme<ReduceOp::Max>));
  rule("argmin", or_by_formula(extreme<ReduceOp::Min>));
  rule("aminmax", or_by_formula(both_extremes));
  rule("mean", or_by_formula(mean));
  rule("var var_mean", or_by_formula(deviation<false>));
  rule("std std_mean", or_by_formula(deviation<true>));
  rule("linalg_vector_norm norm", or_by_formula(norm));
  rule("logsumexp", or_by_formula(logsumexp));
  rule("median nanmedian mode kthvalue", [](const OpCall& call) {
    return Reduced(call).rule(call, /*over_cuts=*/false).needs_elements();
  });
}

}  // namespace tessera::detail
