#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <tessera/runtime/support/tensors.h>

namespace tessera {

namespace detail {
struct BoundCall;
}

/// An op with its arguments, which are found by their names in its schema.
/// A rule sees global shapes here. A rule's local kernel sees the shards.
class OpCall {
 public:
  OpCall(const OpCall&) = delete;
  OpCall& operator=(const OpCall&) = delete;

  const c10::FunctionSchema& schema() const { return op_.schema(); }

  /// Whether the op has this argument, and it is neither None nor an undefined tensor.
  bool has(std::string_view name) const;
  const c10::IValue& operator[](std::string_view name) const;
  /// Undefined where `has` is false.
  at::Tensor tensor(std::string_view name = "self") const;
  /// False where `has` is false.
  bool flag(std::string_view name) const;
  /// An integer or a list of them. Empty where `has` is false.
  std::vector<int64_t> integers(std::string_view name) const;
  /// The same, counted from the front of a tensor with `ndim` dims.
  std::vector<int64_t> dims(std::string_view name, int64_t ndim) const;
  /// The argument "dim", counted from the front.
  int64_t dim(int64_t ndim) const { return dims("dim", ndim).at(0); }
  /// Whether any of these dims of a tensor argument is sharded.
  bool is_cut(std::string_view name, const std::vector<int64_t>& dims) const;

  void set(std::string_view name, c10::IValue value);
  /// Runs the op on the present arguments, and uses them up. Returns its tensor results.
  Tensors run();
  /// Replaces the arguments with the op's results.
  void finish(const Tensors& results);

 private:
  friend struct detail::BoundCall;

  OpCall(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op_(op), stack_(stack) {}

  std::optional<size_t> position(std::string_view name) const;

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
};

}  // namespace tessera
