#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <tessera/dtensor/dispatch/results.h>
#include <tessera/dtensor/tensor/access.h>

namespace tessera::detail {
namespace {

/// Replaces each result in turn, counting undefined ones too.
template <typename Change>
void transform_results(Stack& stack, Change change) {
  size_t index = 0;
  for (auto& value : stack) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) {
        value = change(index, std::move(value).toTensor());
      }
      ++index;
    } else if (value.isTensorList()) {
      auto tensors = value.toTensorVector();
      for (auto& tensor : tensors) {
        tensor = tensor.defined() ? change(index, std::move(tensor)) : tensor;
        ++index;
      }
      value = std::move(tensors);
    }
  }
}

at::Scalar identity_of(ReduceOp op, at::ScalarType dtype) {
  const bool is_lowest = op == ReduceOp::Max;
  if (at::isFloatingType(dtype)) {
    return is_lowest ? -INFINITY : INFINITY;
  }
  return AT_DISPATCH_INTEGRAL_TYPES_AND(at::kBool, dtype, "identity", [&] {
    using Limits = std::numeric_limits<scalar_t>;
    return at::Scalar(is_lowest ? Limits::lowest() : Limits::max());
  });
}

void complete_output(const Decision& decision, Decision::Output& output, const at::Tensor& shard) {
  Layout layout{shard.sizes().vec(), output.axes};
  for (const auto& state : layout.axes) {
    if (state.is_cut()) {
      layout.sizes.at(state.dim) = state.owners.size();
    }
  }
  if (layout.sizes.empty() && !layout.is_replicated()) {
    output.reduction = find_move(decision.mesh, layout, layout.reduced());
    layout = layout.reduced();
  }
  std::optional<Sizes> strides;
  if (decision.is_fallback ||
      (decision.order && !output.is_row_major && decision.order->size() == layout.sizes.size())) {
    strides = at::infer_dense_strides(layout.sizes,
                                      decision.is_fallback ? shard.strides() : *decision.order);
  }
  output.spec = make_spec(decision.mesh, std::move(layout), decision.marks, std::move(strides));
}

/// All-gathers a view or a cast by gathering its source, and then repeating the view or the cast.
class DerivedGatherer final : public Gatherer {
 public:
  DerivedGatherer(const OpEntry& entry, Stack arguments, TensorState& source, size_t result)
      : entry_(entry),
        arguments_(std::move(arguments)),
        source_(source.retained()),
        source_changes_(source.changes()),
        result_(result) {}

  at::Tensor gather(TensorState& state, at::ScalarType dtype) override {
    const auto own_dtype = state.local.scalar_type();
    if (!entry_.is_view) {
      // Drop the source once either tensor is written. A cast may replace the parameter, and must
      // not keep the old shard alive for ever.
      if (source_ && (state.changes() != 0 || source_->changes() != source_changes_)) {
        source_.reset();
      }
      return source_ ? gather_storage(*source_, own_dtype).to(dtype) : at::Tensor();
    }
    Stack stack = arguments_;
    const bool retypes = own_dtype != source_->local.scalar_type();
    stack[0] = gather_storage(*source_, retypes ? source_->local.scalar_type() : dtype);
    entry_.op.callBoxed(&stack);
    const auto view = stack[0].isTensor() ? stack[0].toTensor() : stack[0].toTensorList()[result_];
    return view.to(dtype);
  }

 private:
  const OpEntry& entry_;
  Stack arguments_;
  StatePtr source_;
  uint64_t source_changes_;
  size_t result_;
};

}  // namespace

void wrap_results(Decision& decision, Stack& stack) {
  transform_results(stack, [&](size_t index, at::Tensor shard) {
    if (shard.layout() != at::kStrided || shard.is_quantized() || shard.is_nested()) {
      return shard;
    }
    if (index >= decision.outputs.size()) {
      decision.outputs.resize(index + 1, {AxisStates(grid_of(decision.mesh).ndim())});
    }
    auto& output = decision.outputs[index];
    for (const int64_t dim : output.emptied) {
      shard = shard.narrow(dim, 0, 0);
    }
    if (output.is_identity) {
      shard.fill_(identity_of(decision.reduction, shard.scalar_type()));
    }
    if (!output.spec || shard.sizes() != output.spec->local_sizes) {
      complete_output(decision, output, shard);
    }
    return wrap(output.reduction ? move_shard(shard, output.reduction) : std::move(shard),
                output.spec);
  });
}

void wrap_views(const Decision& decision, Stack& stack, const at::Tensor& base) {
  // A view is an inference tensor exactly when its base is one.
  std::optional<c10::InferenceMode> mode;
  if (base.is_inference() != c10::InferenceMode::is_enabled()) {
    mode.emplace(base.is_inference());
  }
  transform_results(stack, [&](size_t index, at::Tensor shard) {
    const auto& spec = decision.outputs[index].spec;
    TORCH_INTERNAL_ASSERT(shard.sizes() == spec->local_sizes, "a view of shape ", shard.sizes(),
                          " is no shard of ", spec->to_string());
    auto state = c10::make_intrusive<TensorState>(std::move(shard), spec);
    state->base = state_of(base)->owner().retained();
    return wrap(std::move(state));
  });
}

void inherit_gatherer(const OpEntry& entry, const Stack& arguments, TensorState& source,
                      const Stack& results) {
  size_t index = 0;
  for_each_operand(results, [&](const at::Tensor& result) {
    if (state_of(result)->local.device() == source.local.device()) {
      state_of(result)->gatherer =
          std::make_shared<DerivedGatherer>(entry, arguments, source, index);
    }
    ++index;
  });
}

}  // namespace tessera::detail
