#include <ATen/ATen.h>
#include <torch/autograd.h>

#include <tessera/dtensor/ops/blockwise_attention.h>
#include <tessera/dtensor/registry.h>
#include <tessera/runtime/kernels/random_field.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/library.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

using MaybeTensor = std::optional<at::Tensor>;

/// One op serves both directions: with a `grad` it gives the gradients of the query, the key and
/// the value, and without one the output. `rows` and `heads` hold global indices, by which a rank
/// finds the dropout of its shard, and `draw` holds the random key and the global count of heads.
constexpr const char* kBlockwiseSchema =
    "blockwise_attention(Tensor query, Tensor key, Tensor value, Tensor? grad, Tensor? starts, "
    "Tensor? padding, Tensor? rows, Tensor? heads, Tensor? draw, int window, float dropout, "
    "float scale) -> Tensor[]";

Intervals intervals_of(const at::Tensor& indices) {
  const auto values = dense_on_host(indices);
  Intervals set;
  for (const int64_t index : std::span(values.const_data_ptr<int64_t>(), values.numel())) {
    append(set, {index, index + 1});
  }
  return set;
}

/// Some queries of some rows, and the keys that any of them sees.
struct AttentionBlock {
  /// Both take [batch, heads, length, size].
  at::Tensor of_queries(const at::Tensor& tensor) const {
    return of_rows(tensor).slice(2, queries.begin, queries.end);
  }
  at::Tensor of_keys(const at::Tensor& tensor) const {
    return of_rows(tensor).slice(2, keys.begin, keys.end);
  }
  at::Tensor of_rows(const at::Tensor& tensor) const {
    return tensor.defined() ? tensor.slice(0, rows.begin, rows.end) : tensor;
  }

  Interval rows;
  Interval queries;
  Interval keys;
};

std::vector<AttentionBlock> list_blocks(const at::Tensor& query, const AttentionMask& mask) {
  // About what a CPU's cache holds, and enough to keep a GPU busy.
  const int64_t most_logits = query.is_cpu() ? 1 << 19 : 1 << 26;
  const int64_t length = query.size(1);
  // Each row has documents of its own.
  const auto starts = mask.starts.defined() ? dense_on_host(mask.starts) : at::Tensor();
  const int64_t rows_at_once = starts.defined() ? 1 : query.size(0);
  const int64_t span = mask.window > 0 ? std::min(mask.window, length) : length;
  const int64_t step = std::clamp<int64_t>(most_logits / (rows_at_once * query.size(2) * span), 32,
                                           query.is_cpu() ? 64 : 512);
  std::vector<AttentionBlock> blocks;
  for (int64_t row = 0; row < query.size(0); row += rows_at_once) {
    for (int64_t begin = 0; begin < length; begin += step) {
      const int64_t end = std::min(begin + step, length);
      int64_t first_key = mask.window > 0 ? std::max<int64_t>(begin - mask.window + 1, 0) : 0;
      if (starts.defined()) {
        const auto* own = starts.const_data_ptr<int64_t>() + row * length;
        first_key = std::clamp(*std::min_element(own + begin, own + end), first_key, begin);
      }
      blocks.push_back({{row, row + rows_at_once}, {begin, end}, {first_key, end}});
    }
  }
  // Run the widest blocks first, so that the later ones can reuse their memory.
  std::ranges::reverse(blocks);
  return blocks;
}

/// The factors that dropout gives the weights of a block.
class BlockDropout {
 public:
  BlockDropout(const at::Tensor& rows, const at::Tensor& heads, const at::Tensor& draw,
               double chance)
      : rows_(rows.cpu()), heads_(intervals_of(heads)), draw_(draw.cpu()), kept_(1 - chance) {}

  at::Tensor factors(const AttentionBlock& block, const at::Tensor& weights, int64_t length) const {
    const Region region{intervals_of(block.of_rows(rows_)), heads_, {block.queries}, {block.keys}};
    auto values = at::empty_like(weights, at::MemoryFormat::Contiguous);
    fill_random(values, region, {region[0].back().end, draw_[1].item<int64_t>(), length, length},
                draw_[0].item<int64_t>(), 0, bernoulli_quantile(kept_, kept_ > 0 ? 1 / kept_ : 0));
    return values;
  }

 private:
  at::Tensor rows_;
  Intervals heads_;
  at::Tensor draw_;
  double kept_;
};

Tensors blockwise_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const MaybeTensor& gradient, const MaybeTensor& starts,
                         const MaybeTensor& padding, const MaybeTensor& rows,
                         const MaybeTensor& heads, const MaybeTensor& draw, int64_t window,
                         double dropout, double scale) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto sum_dtype = at::toOpMathType(query.scalar_type());
  const auto zeros_as = [&](const at::Tensor& like) {
    return at::zeros(like.sizes(), like.options().dtype(sum_dtype));
  };
  Tensors results = gradient ? Tensors{zeros_as(query), zeros_as(key), zeros_as(value)}
                             : Tensors{zeros_as(value)};
  // Most CPUs multiply faster in fp32, and a GPU in half precision.
  const auto dtype = query.is_cpu() ? sum_dtype : query.scalar_type();
  const auto by_head = [&](const at::Tensor& tensor) { return tensor.transpose(1, 2).to(dtype); };
  const auto product = [&](const at::Tensor& left, const at::Tensor& right) {
    return left.to(dtype).matmul(right);
  };
  if (!query.is_meta() && query.numel() > 0) {
    // Scaled first, or the products might be past the range of fp16.
    const auto queries = by_head(query) * scale;
    const auto keys = by_head(key);
    const auto values = by_head(value);
    const auto upstream = gradient ? by_head(*gradient) : at::Tensor();
    const AttentionMask mask{window, starts.value_or(at::Tensor()), padding.value_or(at::Tensor())};
    const auto drops = rows && heads && draw
                           ? std::optional(BlockDropout(*rows, *heads, *draw, dropout))
                           : std::nullopt;
    for (const auto& block : list_blocks(query, mask)) {
      const auto visible =
          AttentionMask{window, block.of_rows(mask.starts), block.of_rows(mask.padding)}.visible(
              {block.queries.begin, block.queries.end}, {block.keys.begin, block.keys.end},
              query.device());
      const auto logits = product(block.of_queries(queries), block.of_keys(keys).mT());
      const auto weights = logits.add_(at::where(visible, 0.0, -INFINITY)).softmax(-1, sum_dtype);
      const auto factors = drops ? drops->factors(block, weights, query.size(1)) : at::Tensor();
      const auto dropped = drops ? weights * factors : weights;
      if (!gradient) {
        block.of_queries(results[0].transpose(1, 2)).copy_(product(dropped, block.of_keys(values)));
        continue;
      }
      const auto of_output = block.of_queries(upstream);
      const auto of_dropped = product(of_output, block.of_keys(values).mT()).to(sum_dtype);
      const auto of_logits = at::_softmax_backward_data(drops ? of_dropped * factors : of_dropped,
                                                        weights, -1, sum_dtype);
      block.of_queries(results[0].transpose(1, 2))
          .add_(product(of_logits, block.of_keys(keys)), scale);
      block.of_keys(results[1].transpose(1, 2))
          .add_(product(of_logits.mT(), block.of_queries(queries)));
      block.of_keys(results[2].transpose(1, 2)).add_(product(dropped.mT(), of_output));
    }
  }
  for (auto& result : results) {
    result = result.to(query.scalar_type());
  }
  return results;
}

Rule blockwise_rule(const OpCall& call) {
  const Rule::Labels by_row_and_head{{0}, {}, {1}};
  Rule rule = Rule()
                  .input("query key value grad", by_row_and_head)
                  .input("starts padding rows", {{0}})
                  .input("heads", {{1}})
                  .output(by_row_and_head);
  return call.has("grad") ? rule.output(by_row_and_head).output(by_row_and_head) : rule;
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

/// All that the op needs besides the tensors that have gradients.
struct BlockwiseCall final : torch::CustomClassHolder {
  Tensors run(const Tensors& inputs, const MaybeTensor& gradient) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return blockwise_op().call(inputs[0], inputs[1], inputs[2], gradient, starts, padding, rows,
                               heads, draw, window, dropout, scale);
  }

  MaybeTensor starts, padding, rows, heads, draw;
  int64_t window = 0;
  double dropout = 0;
  double scale = 1;
};

struct BlockwiseAttention : torch::autograd::Function<BlockwiseAttention> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const c10::intrusive_ptr<BlockwiseCall>& call) {
    context->save_for_backward({query, key, value});
    context->set_materialize_grads(false);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return call->run({query, key, value}, std::nullopt)[0];
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TESSERA_CHECK(!at::GradMode::is_enabled(),
                  "attend: attention with a mask or dropout has no second derivative.");
    const auto call = context->saved_data["call"].toCapsule();
    auto results = gradients[0].defined() ? static_cast<const BlockwiseCall&>(*call).run(
                                                context->get_saved_variables(), gradients[0])
                                          : Tensors();
    results.resize(4);
    return results;
  }
};

}  // namespace

at::Tensor attend_blockwise(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const AttentionMask& mask, double dropout, double scale) {
  const auto call = c10::make_intrusive<BlockwiseCall>();
  const auto for_each_row = [&](const at::Tensor& tensor) {
    return tensor.defined()
               ? MaybeTensor(tensor.to(at::kLong).expand({query.size(0), query.size(1)}))
               : std::nullopt;
  };
  call->starts = for_each_row(mask.starts);
  call->padding = for_each_row(mask.padding);
  call->window = mask.window;
  call->dropout = dropout;
  call->scale = scale;
  if (dropout > 0) {
    // A micro-batch draws what its rows would draw in the whole batch.
    const auto part = random_state().part;
    const bool is_micro_batch = part.samples == query.size(0);
    const int64_t first_row = is_micro_batch ? part.first_sample : 0;
    const uint64_t key_of_draw = mix(next_random_key(), is_micro_batch ? 0 : part.first_sample);
    call->rows = at::arange(first_row, first_row + query.size(0), at::kLong);
    call->heads = at::arange(query.size(2), at::kLong);
    call->draw = at::tensor({static_cast<int64_t>(key_of_draw), query.size(2)}, at::kLong);
  }
  return BlockwiseAttention::apply(query, key, value, call);
}

}  // namespace tessera::detail
