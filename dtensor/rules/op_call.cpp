#include <tessera/dtensor/rules/operands.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

std::optional<size_t> OpCall::position(std::string_view name) const {
  const auto& arguments = schema().arguments();
  const auto found = std::ranges::find(arguments, name, &c10::Argument::name);
  return found == arguments.end() ? std::nullopt : std::optional(found - arguments.begin());
}

bool OpCall::has(std::string_view name) const {
  const auto index = position(name);
  return index && !stack_[*index].isNone() &&
         (!stack_[*index].isTensor() || stack_[*index].toTensor().defined());
}

const c10::IValue& OpCall::operator[](std::string_view name) const {
  const auto index = position(name);
  if (!index) {
    detail::fail("{} has no argument \"{}\".", schema().name(), name);
  }
  return stack_[*index];
}

at::Tensor OpCall::tensor(std::string_view name) const {
  return has(name) ? (*this)[name].toTensor() : at::Tensor();
}

bool OpCall::flag(std::string_view name) const {
  return has(name) && (*this)[name].toBool();
}

std::vector<int64_t> OpCall::integers(std::string_view name) const {
  std::vector<int64_t> values;
  if (!has(name)) {
    return values;
  }
  const auto& value = (*this)[name];
  for (const auto& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    values.push_back(item.toInt());
  }
  return values;
}

std::vector<int64_t> OpCall::dims(std::string_view name, int64_t ndim) const {
  auto values = integers(name);
  for (auto& value : values) {
    value = c10::maybe_wrap_dim(value, ndim);
  }
  return values;
}

bool OpCall::is_cut(std::string_view name, const std::vector<int64_t>& dims) const {
  const auto& bound = detail::BoundCall::of(*this);
  if (bound.layouts.empty() || !has(name)) {
    return false;
  }
  return std::ranges::any_of(bound.layouts[bound.operand_index(name)].axes, [&](const auto& state) {
    return state.is_cut() && std::ranges::count(dims, state.dim) > 0;
  });
}

void OpCall::set(std::string_view name, c10::IValue value) {
  stack_[&(*this)[name] - stack_.data()] = std::move(value);
}

Tensors OpCall::run() {
  if (const auto* kernel = detail::BoundCall::of(*this).local_kernel) {
    detail::BoundCall without_kernel(op_, stack_);
    (*kernel)(without_kernel);
  } else {
    op_.callBoxed(&stack_);
  }
  Tensors results;
  for (const auto& value : stack_) {
    if (value.isTensor()) {
      results.push_back(value.toTensor());
    }
  }
  return results;
}

void OpCall::finish(const Tensors& results) {
  const auto& returns = schema().returns();
  if (returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::ListType) {
    stack_ = {results};
  } else {
    stack_.assign(results.begin(), results.end());
  }
}

}  // namespace tessera
