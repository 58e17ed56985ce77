#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <tessera/plans/hooks.h>

namespace tessera {
namespace detail {

template <typename Value>
constexpr bool kIsTensor = std::is_base_of_v<at::Tensor, std::decay_t<Value>> ||
                           std::is_same_v<std::decay_t<Value>, std::optional<at::Tensor>>;

template <typename Value>
at::Tensor tensor_in(const Value& value) {
  if constexpr (kIsTensor<Value>) {
    return std::optional<at::Tensor>(value).value_or(at::Tensor());
  } else {
    return {};
  }
}

/// Returns `tensor` if `value` is a tensor or an optional one, and otherwise `value` itself.
template <typename Value>
decltype(auto) substitute(Value&& value, at::Tensor& tensor) {
  if constexpr (std::is_base_of_v<at::Tensor, std::decay_t<Value>>) {
    return (tensor);
  } else if constexpr (kIsTensor<Value>) {
    return tensor.defined() ? std::optional(tensor) : std::nullopt;
  } else {
    return std::forward<Value>(value);
  }
}

/// Visits each position of a result: a tuple's or a vector's elements, or else the value itself.
template <typename Result, typename Visit>
void for_each_position(Result& result, Visit visit) {
  if constexpr (std::is_same_v<Result, Tensors>) {
    std::ranges::for_each(result, visit);
  } else if constexpr (requires { std::tuple_size<Result>::value; }) {
    std::apply([&](auto&... values) { (visit(values), ...); }, result);
  } else {
    visit(result);
  }
}

template <typename Result>
Tensors tensors_in(Result& result) {
  Tensors tensors;
  for_each_position(result, [&](const auto& value) { tensors.push_back(tensor_in(value)); });
  return tensors;
}

template <typename Impl, typename... Arguments>
auto forward_with(Impl& module, Tensors& tensors, Arguments&&... arguments) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return module.forward(substitute(std::forward<Arguments>(arguments), tensors.at(kIndex))...);
  }(std::index_sequence_for<Arguments...>());
}

template <typename Impl, typename... Arguments>
ForwardFunction retain_forward(std::shared_ptr<Impl> module, const Arguments&... arguments) {
  if constexpr ((std::is_copy_constructible_v<Arguments> && ...)) {
    at::Tensor none;
    return [module, kept = std::tuple(substitute(arguments, none)...)](Tensors tensors) {
      auto copies = kept;
      auto result = std::apply(
          [&](auto&... values) { return forward_with(*module, tensors, values...); }, copies);
      return tensors_in(result);
    };
  } else {
    TORCH_CHECK(false, module->name(), " cannot be run again: an argument cannot be copied.");
  }
}

}  // namespace detail

/// A module holder whose call operator runs the module's hooks. It holds any module, stock or not.
template <typename Impl>
class Hooked : public torch::nn::ModuleHolder<Impl> {
 public:
  using torch::nn::ModuleHolder<Impl>::ModuleHolder;

  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) const {
    Impl& module = *this->ptr();
    using Result = decltype(module.forward(std::forward<Arguments>(arguments)...));
    const auto hooks = detail::hooks_of(module);
    if (!hooks) {
      return module.forward(std::forward<Arguments>(arguments)...);
    }
    std::optional<Result> result;
    const ForwardCall call{[&](Tensors tensors) {
                             return detail::tensors_in(result.emplace(detail::forward_with(
                                 module, tensors, std::forward<Arguments>(arguments)...)));
                           },
                           [&] { return detail::retain_forward(this->ptr(), arguments...); }};
    auto outputs = detail::run_hooked(*hooks, call, {detail::tensor_in(arguments)...});
    size_t position = 0;
    detail::for_each_position(result.value(), [&](auto& value) {
      if constexpr (detail::kIsTensor<decltype(value)>) {
        value = detail::substitute(value, outputs.at(position));
      }
      ++position;
    });
    return std::move(result).value();
  }
};

/// LibTorch's layers in holders that run hooks.
namespace nn {
using Linear = Hooked<torch::nn::LinearImpl>;
using Embedding = Hooked<torch::nn::EmbeddingImpl>;
using LayerNorm = Hooked<torch::nn::LayerNormImpl>;

/// A layer without bias whose weight is a parameter of another module, as a tied head's is.
/// It is not listed a second time in `parameters()`, where an optimizer would step it twice.
Linear tied_linear(const at::Tensor& weight);
}  // namespace nn

}  // namespace tessera

/// Use in place of TORCH_MODULE.
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name
#define TESSERA_MODULE(Name) using Name = ::tessera::Hooked<Name##Impl>
