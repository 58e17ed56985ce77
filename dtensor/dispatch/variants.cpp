#include <ATen/ATen.h>

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

// The out=, in-place view and foreach variants of an op, derived from its schema.
namespace tessera::detail {
namespace {

/// The overload of `name` that takes the op's arguments, less those that receive results.
std::optional<c10::OperatorHandle> functional_twin(const c10::OperatorHandle& op,
                                                   const std::string& name) {
  static const auto* const overloads = [] {
    auto* byname = new std::unordered_multimap<std::string, c10::OperatorName>;
    for (const auto& known : c10::Dispatcher::singleton().getAllOpNames()) {
      byname->emplace(known.name, known);
    }
    return byname;
  }();
  auto inputs = op.schema().arguments();
  std::erase_if(inputs, [](const auto& argument) { return argument.is_out(); });
  const auto alike = [](const c10::Argument& left, const c10::Argument& right) {
    return left.name() == right.name() && *left.type() == *right.type();
  };
  for (auto [found, end] = overloads->equal_range(name); found != end; ++found) {
    const auto twin = c10::Dispatcher::singleton().findSchema(found->second);
    if (twin && std::ranges::equal(twin->schema().arguments(), inputs, alike)) {
      return twin;
    }
  }
  return std::nullopt;
}

/// Casts the operands of `cat`, `stack`, `var` and `std` to the dtype of `out=`, so that the result
/// is not rounded to a narrower dtype on the way.
void cast_operands(const std::string& name, Stack& stack, at::ScalarType dtype) {
  const bool joins = name == "cat" || name == "stack" || name == "_stack";
  if (joins || name == "var" || name == "std") {
    transform_operands(stack, [&](size_t /*index*/, const at::Tensor& operand) {
      const bool casts = joins ? c10::canCast(operand.scalar_type(), dtype)
                               : operand.is_floating_point() && at::isFloatingType(dtype) &&
                                     c10::elementSize(dtype) > operand.itemsize();
      return casts ? operand.to(dtype) : operand;
    });
  }
}

void run_out_variant(const OpEntry& entry, Stack& stack) {
  const auto& twin = entry.functional.value();
  const auto inputs = static_cast<int64_t>(twin.schema().arguments().size());
  Stack outs(stack.begin() + inputs, stack.end());
  stack.resize(inputs);
  // A reduction accumulates in the type of its output.
  if (const auto dtype = twin.schema().argumentIndexWithName("dtype");
      dtype && stack[*dtype].isNone() && outs[0].isTensor() &&
      entry.name.find("norm") == std::string::npos) {
    stack[*dtype] = outs[0].toTensor().scalar_type();
  }
  if (outs[0].isTensor()) {
    cast_operands(base_name(twin.schema().name()), stack, outs[0].toTensor().scalar_type());
  }
  twin.callBoxed(&stack);
  Tensors results;
  for_each_operand(stack, [&](const at::Tensor& result) { results.push_back(result); });
  size_t next = 0;
  for_each_operand(outs,
                   [&](const at::Tensor& out) { assign_out(entry.name, out, results.at(next++)); });
  outs.resize(entry.op.schema().returns().size());
  stack = std::move(outs);
}

void run_view_in_place(const OpEntry& entry, Stack& stack) {
  const auto self = stack[0].toTensor();
  entry.functional.value().callBoxed(&stack);
  rebind(self, stack[0].toTensor());
  stack[0] = self;
}

/// Keeps one element of each list argument, and of a tensor that holds a number for each.
Stack element_of(const OpEntry& entry, const Stack& stack, int64_t element) {
  Stack single = stack;
  for (size_t index = 0; index < single.size(); ++index) {
    auto& value = single[index];
    if (value.isList() && !value.toListRef().empty()) {
      c10::impl::GenericList list(value.toList().elementType());
      list.push_back(value.toListRef()[element]);
      value = list;
    } else if (value.isTensor() && entry.op.schema().arguments()[index].name() == "scalars") {
      value = value.toTensor().narrow(0, element, 1);
    }
  }
  return single;
}

/// Each element of the lists has a layout of its own, so each gets its own decision.
void run_for_each(const OpEntry& entry, Stack& stack) {
  const auto length = std::ranges::find_if(stack, &c10::IValue::isList)->toListRef().size();
  for (const auto& value : stack) {
    TESSERA_CHECK(
        !value.isList() || value.toListRef().empty() || value.toListRef().size() == length,
        "{}: the lists must be equally long, but have {} and {} elements.", entry.name, length,
        value.toListRef().size());
  }
  std::vector<Tensors> results(entry.op.schema().returns().size());
  for (size_t element = 0; element < length; ++element) {
    Stack single = element_of(entry, stack, static_cast<int64_t>(element));
    if (has_distributed_operand(single)) {
      run_by_rule(entry, single);
    } else {
      entry.op.callBoxed(&single);
    }
    for (size_t index = 0; index < results.size(); ++index) {
      std::ranges::copy(single[index].toTensorVector(), std::back_inserter(results[index]));
    }
  }
  stack.assign(results.begin(), results.end());
}

Rule list_reduction(const OpCall& call) {
  return Rule::composed([name = call.schema().name()](OpCall& global, Rule::Reduce) {
    const auto self = global["self"].toTensorList().get(0);
    if (name == "aten::_foreach_max") {
      return Tensors{self.max()};
    }
    return Tensors{at::linalg_vector_norm(self, global["ord"].toScalar(), std::nullopt, false,
                                          global["dtype"].toOptional<at::ScalarType>())};
  });
}

/// Whether `_foreach_<name>` is known to treat the elements of its lists apart. Another LibTorch
/// may add ops that do not, or that are not elementwise, so any other name takes the fallback.
bool is_known_foreach(const std::string& name) {
  static const auto known = split(
      "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf "
      "erfc exp expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mm mul neg "
      "norm pow powsum reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero");
  return std::ranges::find(known, name) != known.end();
}

/// The rule of a known foreach op. Those that are not singled out here are elementwise.
RuleFunction rule_for_lists(const std::string& name) {
  if (name == "norm" || name == "max") {
    return list_reduction;
  }
  if (name == "mm" || name == "powsum") {
    return nullptr;
  }
  if (name == "addcmul" || name == "addcdiv") {
    return [](const OpCall&) { return Rule::elementwise().input("scalars", {}); };
  }
  if (name == "pow") {
    // With a number for its base, the result is contiguous.
    return [](const OpCall& call) {
      return call["self"].isList() ? Rule::elementwise() : Rule("*->*");
    };
  }
  const auto* single = RuleTable::builtin().find(name);
  if (name == "add" || name == "sub") {
    // The second operand has another name where it is a number.
    return [](const OpCall& call) {
      return call.has("other") && call["other"].isList()
                 ? Rule::elementwise().linear_in("self other")
                 : Rule::elementwise();
    };
  }
  return single != nullptr && (name == "mul" || name == "neg" || name == "zero" || name == "copy")
             ? *single
             : [](const OpCall&) { return Rule::elementwise(); };
}

}  // namespace

void assign_out(std::string_view name, const at::Tensor& out, const at::Tensor& result) {
  TESSERA_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()),
                "{}: a result of type {} cannot be written to an output of type {}.", name,
                c10::toString(result.scalar_type()), c10::toString(out.scalar_type()));
  // An output of another shape gets new memory, unless it is a view, whose base would not follow.
  if (const auto* state = state_of(out);
      state != nullptr && !state->base && out.sizes() != result.sizes()) {
    rebind(out, moved_to(result, spec_on(result, state->spec->mesh)).to(out.scalar_type()));
  } else {
    out.resize_(result.sizes()).copy_(result);
  }
}

bool has_distributed_operand(const Stack& stack) {
  bool found = false;
  for_each_operand(stack, [&](const auto& tensor) { found |= state_of(tensor) != nullptr; });
  return found;
}

bool choose_variant_handler(OpEntry& entry) {
  const auto& schema = entry.op.schema();
  const auto name = base_name(schema.name());
  bool is_foreach = false;
  if (constexpr std::string_view kForeach = "_foreach_"; name.starts_with(kForeach)) {
    const auto single = name.substr(kForeach.size());
    is_foreach = is_known_foreach(single);
    entry.rule = is_foreach ? rule_for_lists(single) : nullptr;
  }
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) {
    entry.functional = functional_twin(entry.op, schema.name());
    entry.handler = entry.functional ? run_out_variant : run_by_rule;
    entry.rule = entry.functional ? entry.rule : nullptr;
    return true;
  }
  if (name == "t" || name == "transpose" || name == "squeeze" || name == "unsqueeze") {
    entry.functional = functional_twin(entry.op, "aten::" + name);
    entry.handler = run_view_in_place;
    return schema.is_mutable();
  }
  const bool is_optimizer =
      name.starts_with("_fused_") && schema.arguments()[0].name() == "self" && entry.rule;
  entry.handler = run_for_each;
  entry.reads_numbers = entry.reads_numbers && !is_foreach && !is_optimizer;
  return is_foreach || is_optimizer;
}

}  // namespace tessera::detail
