#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

/// Elementwise ops that LibTorch does not tag as such.
constexpr std::string_view kUntagged =
    "__irshift__ _add_relu _masked_scale _prelu_kernel _prelu_kernel_backward complex polar "
    "elu_backward fill floor_divide hardshrink_backward hardsigmoid_backward hardswish "
    "hardswish_backward hardtanh_backward leaky_relu_backward mish_backward "
    "softplus_backward softshrink_backward";

void add_tagged(RuleTable& rule) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && op->hasTag(at::Tag::pointwise) &&
        op->schema().returns().at(0).type()->kind() == c10::TypeKind::TensorType &&
        op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ==
            (name.name == "aten::silu_backward")) {
      rule(base_name(name.name), [](const OpCall&) { return Rule::elementwise(); });
    }
  }
}

Rule sum_of_two(const OpCall& call) {
  // Adding a number is not linear: each rank would add it to its own part of a Partial sum.
  return call["other"].isTensor() ? Rule::elementwise().linear_in("self other")
                                  : Rule::elementwise();
}

/// Division is linear only by a nonzero number. A tensor may hold a zero, and the parts of a
/// Partial sum, each divided by zero, could add up to NaN in place of infinity.
Rule quotient(const OpCall& call) {
  const bool is_linear = !call.has("rounding_mode") && !call["other"].isTensor() &&
                         !call["other"].toScalar().equal(0) &&
                         !at::isIntegralType(call.tensor().scalar_type(), /*includeBool=*/true);
  return is_linear ? Rule::elementwise().linear_in("self") : Rule::elementwise();
}

Rule copy(const OpCall& call) {
  const auto dtype_of = [&](const char* name) {
    return (call[name].isList() ? call[name].toTensorList().get(0) : call.tensor(name))
        .scalar_type();
  };
  // The functional overload converts `src` to the dtype of `self` too, though it writes to neither.
  const bool converts = !call.schema().is_mutable() && dtype_of("self") != dtype_of("src");
  return converts ? Rule::elementwise() : Rule::elementwise().linear_in("self src");
}

/// `new_zeros` and similar ops keep the sharding of the leading dims that they share with `self`.
Rule new_tensor(const OpCall& call) {
  const auto sizes = call.integers("size");
  const auto own = call.tensor().sizes();
  const bool is_alike = own == sizes;
  const int64_t shared = std::ranges::mismatch(own, sizes).in1 - own.begin();
  const auto labels = label_dims(is_alike || !call.has("stride") ? shared : 0);
  Rule rule =
      Rule().input("self", labels).output(labels).shape_only("self").sized_by("size", sizes);
  if (!call.has("stride") || !is_alike) {
    return rule;
  }
  // Autograd makes a gradient's buffer this way, and then copies into it.
  return rule.copies().locally([](OpCall& local) {
    local.set("stride", at::infer_dense_strides(local.integers("size"), local.integers("stride")));
    local.run();
  });
}

}  // namespace

void add_pointwise_rules(RuleTable& rule) {
  add_tagged(rule);
  rule(kUntagged, Rule::elementwise());
  rule("add sub rsub", sum_of_two);
  rule("mul", Rule::elementwise()).linear_in_each();
  rule("div", quotient);
  rule("neg conj_physical _conj_physical", Rule::elementwise()).linear_in("self");
  rule("zero", Rule::elementwise()).linear_in("self");
  rule("clone", Rule::elementwise()).copies();
  rule("copy", copy);
  // Their results are contiguous, whatever the operands are.
  rule("masked_fill", "*,*,*->*");
  rule("mvlgamma", "*->*");
  rule("_to_copy", Rule::elementwise()).linear_in("self");
  rule("empty_like zeros_like ones_like full_like", Rule::elementwise()).shape_only("self");
  rule("new_empty new_zeros new_ones new_full new_empty_strided", new_tensor);
  // The second result is a buffer, which CUDA leaves empty.
  rule("log_sigmoid_forward",
       [](const OpCall& call) { return call.tensor().is_cpu() ? Rule("*->*,*") : Rule("*->*"); });
  rule("log_sigmoid_backward", [](const OpCall& call) {
    return call.tensor().is_cpu() ? Rule::elementwise() : Rule("*,*->*");
  });
  // These take lists, and are run one parameter at a time.
  rule("_fused_adam _fused_adamw _fused_sgd _fused_adagrad",
       [](const OpCall&) { return Rule::elementwise(); });
}

}  // namespace tessera::detail
