#pragma once

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/plans/hooks.h>

// The record of one dry run of a module: its ops, the values between them, and its hooked calls.
namespace tessera::detail {

/// Places in the lists of a ModuleTrace.
using ValueId = size_t;
using OpId = size_t;

struct TracedValue {
  int64_t bytes() const { return product(sizes) * element_size; }

  Sizes sizes;
  Sizes strides;
  int64_t element_size = 0;
  std::optional<OpId> producer;
  /// The ops that read its elements, and not only its shape.
  std::vector<OpId> readers;
  /// The parameter or buffer that this is, or is a view or a cast of.
  std::optional<ValueId> source;
  /// Whether it comes from a weight, so that the dry run gives it no values.
  bool is_blank = false;
  /// Whether a gradient would pass through it, if no parameter were frozen.
  bool has_gradient = false;
};

/// How a matrix product, a convolution or a lookup uses a parameter.
struct WeightUse {
  ValueId parameter;
  /// The two operands. `weight` is the parameter, or a view or a cast of it.
  ValueId weight;
  ValueId input;
  /// The dims that the op sums over, and the result's dim of features.
  int64_t weight_dim;
  int64_t input_dim;
  int64_t result_dim;
  /// The parameter's dims of inputs and of outputs.
  int64_t row_dim;
  int64_t column_dim;
  bool is_lookup;
};

struct TracedOp {
  const OpEntry* entry;
  /// For example "add" for `add_.Tensor`.
  std::string name;
  /// With meta tensors for its tensors.
  Stack arguments;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  std::optional<WeightUse> use;
};

/// A call through a Hooked holder, which made the ops from `begin` to before `end`.
struct TracedCall {
  bool contains(OpId op) const { return op >= begin && op < end; }

  const torch::nn::Module* module;
  OpId begin;
  OpId end;
  /// Its first argument and its first result.
  std::optional<ValueId> input;
  std::optional<ValueId> output;
};

struct ModuleTrace {
  bool is_parameter(ValueId value) const { return value < parameters; }
  /// The dim of the value's source that is this dim of the value, if one is.
  std::optional<int64_t> source_dim(ValueId value, int64_t dim) const;
  /// The value of which this is a view, by any number of steps, or else this itself.
  ValueId before_views(ValueId value) const;

  /// The parameters and then the buffers. They are the first values too.
  Tensors state;
  size_t parameters = 0;
  std::vector<TracedValue> values;
  std::vector<TracedOp> ops;
  /// In the order in which they began.
  std::vector<TracedCall> calls;
};

ModuleTrace trace_module(const torch::nn::Module& root, const std::function<void()>& forward);

}  // namespace tessera::detail
