#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/autograd.h>

#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/ops/blockwise_attention.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/ops/local_attention.h>
#include <tessera/dtensor/registry.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/library.h>

namespace tessera::detail {
namespace {

using MaybeTensor = std::optional<at::Tensor>;

enum AttentionMethod : uint8_t { kInBlocks, kFusedKernel, kOnlyLargest };

/// One op serves both directions. With a `grad` it gives the gradients of the query, the key and
/// the value. Without one it gives the output, and a number for each query: the fused kernel's
/// logsumexp, or the largest logit. `queries`, `rows` and `heads` hold global indices, by which a
/// rank finds the mask and the dropout of its shard. `draw` holds the random key and the global
/// count of heads.
constexpr const char* kBlockwiseSchema =
    "blockwise_attention(Tensor query, Tensor key, Tensor value, Tensor? grad, Tensor? out, "
    "Tensor? sums, Tensor? bias, Tensor? starts, Tensor? padding, Tensor? queries, Tensor? rows, "
    "Tensor? heads, Tensor? draw, int window, float dropout, float scale, bool causal, int method) "
    "-> Tensor[]";

Tensors blockwise_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const MaybeTensor& gradient, const MaybeTensor& output,
                         const MaybeTensor& sums, const MaybeTensor& bias,
                         const MaybeTensor& starts, const MaybeTensor& padding,
                         const MaybeTensor& queries, const MaybeTensor& rows,
                         const MaybeTensor& heads, const MaybeTensor& draw, int64_t window,
                         double dropout, double scale, bool is_causal, int64_t method) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto for_each_query = [&](at::IntArrayRef more, at::ScalarType dtype) {
    auto sizes = query.sizes().slice(0, 3).vec();
    sizes.insert(sizes.end(), more.begin(), more.end());
    return query.new_zeros(sizes, dtype);
  };
  const auto no_numbers = [&] { return for_each_query({}, at::toOpMathType(query.scalar_type())); };
  const auto no_output = [&] {
    return for_each_query(method == kOnlyLargest ? 0 : value.size(3), query.scalar_type());
  };
  if (query.is_meta() || query.numel() == 0) {
    return gradient ? Tensors{query.new_zeros(query.sizes()), key.new_zeros(key.sizes()),
                              value.new_zeros(value.sizes())}
                    : Tensors{no_output(), no_numbers()};
  }
  LocalAttention attention{
      .query = query,
      .key = key,
      .value = value,
      .queries = queries ? intervals_of(*queries) : Intervals{{0, query.size(1)}},
      .scale = scale,
      .is_causal = is_causal,
      .mask = {window, starts.value_or(at::Tensor()), padding.value_or(at::Tensor())},
      .bias = bias.value_or(at::Tensor())};
  if (rows && heads && draw) {
    const auto numbers = draw->cpu();
    attention.dropout = {rows->cpu(), heads->cpu(), numbers[0].item<int64_t>(),
                         numbers[1].item<int64_t>(), dropout};
  }
  if (gradient) {
    auto results = method == kFusedKernel
                       ? attention.backward_fused(*gradient, output.value(), sums.value())
                       : attention.backward_in_blocks(*gradient);
    for (auto& result : results) {
      result = result.to(query.scalar_type());
    }
    return results;
  }
  if (method == kOnlyLargest) {
    return {no_output(), attention.largest()};
  }
  return method == kFusedKernel ? attention.forward_fused()
                                : Tensors{attention.forward_in_blocks(), no_numbers()};
}

Rule blockwise_rule(const OpCall& call) {
  const auto query = call.tensor("query");
  const Rule::Label row{0};
  const Rule::Label kv_head{1};
  const Rule::Label head{1, query.size(2) / call.tensor("key").size(2)};
  // Without their indices, a rank could not place its queries in the sequence.
  const Rule::Label position{call.has("queries") ? 2 : -1};
  const Rule::Labels of_queries{row, position, head};
  const Rule::Labels of_keys{row, {}, kv_head};
  const std::array logits{query.size(0), query.size(2), query.size(1), call.tensor("key").size(1)};
  Rule rule =
      Rule()
          .input("query grad out sums", of_queries)
          .input("key value", of_keys)
          .input("bias", broadcast_labels(call.tensor("bias"), {row, head, position, {}}, logits))
          .input("starts padding rows", {row})
          .input("queries", {position})
          .input("heads", {head})
          .output(of_queries);
  return call.has("grad") ? rule.output(of_keys).output(of_keys) : rule.output(of_queries);
}

/// The op is defined on first use, since a static library's initialisers may be left out.
const auto& blockwise_op() {
  static const auto op = [] {
    auto& library = lasting_library(torch::Library::FRAGMENT, "tessera");
    library.def(kBlockwiseSchema);
    for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
      library.impl("blockwise_attention", torch::dispatch(key, blockwise_kernel));
    }
    register_rule("tessera::blockwise_attention", blockwise_rule);
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("tessera::blockwise_attention", "")
        .typed<decltype(blockwise_kernel)>();
  }();
  return op;
}

/// All that the op needs besides the tensors that autograd saves.
struct BlockwiseCall final : torch::CustomClassHolder {
  BlockwiseCall(const at::Tensor& query, const BlockwiseOptions& options) : options(options) {
    const auto for_each_row = [&](const at::Tensor& tensor) {
      return tensor.defined()
                 ? MaybeTensor(tensor.to(at::kLong).expand({query.size(0), query.size(1)}))
                 : std::nullopt;
    };
    starts = for_each_row(options.mask.starts);
    padding = for_each_row(options.mask.padding);
    if (is_sharded(query, 1)) {
      queries = at::arange(query.size(1), at::kLong);
    }
    if (options.dropout > 0) {
      // A micro-batch draws what its rows would draw in the whole batch.
      const auto part = random_state().part;
      const bool is_micro_batch = part.samples == query.size(0);
      const int64_t first_row = is_micro_batch ? part.first_sample : 0;
      const uint64_t key = mix(next_random_key(), is_micro_batch ? 0 : part.first_sample);
      rows = at::arange(first_row, first_row + query.size(0), at::kLong);
      heads = at::arange(query.size(2), at::kLong);
      draw = at::tensor({static_cast<int64_t>(key), query.size(2)}, at::kLong);
    }
  }

  /// `saved` has the query, the key and the value, and then any results of the fused kernel.
  Tensors run(const Tensors& saved, const MaybeTensor& gradient) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto result = [&](size_t index) {
      return index < saved.size() ? MaybeTensor(saved[index]) : std::nullopt;
    };
    const auto bias = options.bias.defined() ? MaybeTensor(options.bias) : std::nullopt;
    return blockwise_op().call(saved[0], saved[1], saved[2], gradient, result(3), result(4), bias,
                               starts, padding, queries, rows, heads, draw, options.mask.window,
                               options.dropout, options.scale, options.is_causal, method);
  }

  BlockwiseOptions options;
  AttentionMethod method = kInBlocks;
  MaybeTensor starts, padding, queries, rows, heads, draw;
};

struct BlockwiseAttention : torch::autograd::Function<BlockwiseAttention> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const c10::intrusive_ptr<BlockwiseCall>& call) {
    Tensors saved{query, key, value};
    const auto results = call->run(saved, std::nullopt);
    if (call->method == kFusedKernel) {
      saved.insert(saved.end(), results.begin(), results.end());
    }
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return results[0];
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TESSERA_CHECK(!at::GradMode::is_enabled(),
                  "attend: attention with a mask, dropout or a sharded sequence has no second "
                  "derivative.");
    const auto call = context->saved_data["call"].toCapsule();
    auto results = gradients[0].defined() ? static_cast<const BlockwiseCall&>(*call).run(
                                                context->get_saved_variables(), gradients[0])
                                          : Tensors();
    results.resize(4);
    return results;
  }
};

/// Keys or values as the op takes them. With fewer KV heads than ranks, each query head gets its
/// own, so that the heads can stay sharded.
at::Tensor ready_for(const at::Tensor& query, const at::Tensor& heads) {
  const bool spans_ranks = is_sharded(query, 2) && !is_sharded(heads, 2);
  return gathered_at_each_use(spans_ranks ? for_each_query(heads, query) : heads, 1);
}

}  // namespace

at::Tensor for_each_query(const at::Tensor& heads, const at::Tensor& query) {
  const int64_t group = query.size(2) / heads.size(2);
  if (group == 1) {
    return heads;
  }
  if (is_sharded(heads, 2) || !is_sharded(query, 2)) {
    return heads.repeat_interleave(group, 2);
  }
  // A group of query heads spans ranks. The gradient of `index_select` needs no all-gather there.
  const auto query_heads = at::arange(query.size(2), at::dtype(at::kLong).device(heads.device()));
  return heads.index_select(2, query_heads.floor_divide(group));
}

at::Tensor gathered_at_each_use(const at::Tensor& tensor, int64_t dim) {
  if (!is_sharded(tensor, dim)) {
    return tensor;
  }
  const auto& spec = *state_of(tensor)->spec;
  AxisMask axes = 0;
  for (size_t axis = 0; axis < spec.layout.axes.size(); ++axis) {
    axes |= spec.layout.axes[axis].cuts(dim) ? axis_bit(axis) : 0;
  }
  auto marks = spec.marks;
  marks.storage |= axes;
  return relayout(tensor, make_spec(spec.mesh, spec.layout, marks), axes, "attention");
}

at::Tensor attend_blockwise(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const BlockwiseOptions& options) {
  const auto call = c10::make_intrusive<BlockwiseCall>(query, options);
  if (query.is_cpu() && options.mask.window == 0 && !call->starts && !call->padding &&
      options.dropout == 0 && value.size(3) == key.size(3)) {
    call->method = kFusedKernel;
  }
  auto keys = ready_for(query, key);
  auto values = ready_for(query, value);
  if (keys.size(2) != values.size(2)) {
    keys = for_each_query(keys, query);
    values = for_each_query(values, query);
  }
  return BlockwiseAttention::apply(query, keys, values, call);
}

at::Tensor largest_blockwise(const at::Tensor& query, const at::Tensor& key,
                             const BlockwiseOptions& options) {
  const at::NoGradGuard no_grad;
  BlockwiseCall call(query, options);
  call.method = kOnlyLargest;
  const auto keys = ready_for(query, key);
  return call.run({query, keys, keys}, std::nullopt)[1];
}

}  // namespace tessera::detail
