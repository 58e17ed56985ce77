#include <ATen/ATen.h>

#include <tessera/dtensor/ops/local_attention.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

/// Some queries of some rows, and the keys that any of them sees.
struct AttentionBlock {
  /// Both take [batch, heads, length, ...].
  at::Tensor of_queries(const at::Tensor& tensor) const {
    return of_rows(tensor).narrow(2, place, queries.length());
  }
  at::Tensor of_keys(const at::Tensor& tensor) const {
    return of_rows(tensor).slice(2, keys.begin, keys.end);
  }
  at::Tensor of_rows(const at::Tensor& tensor) const {
    return tensor.defined() ? tensor.slice(0, rows.begin, rows.end) : tensor;
  }

  Interval rows;
  /// Their indices in the sequence, and where the first is among this rank's queries.
  Interval queries;
  int64_t place;
  Interval keys;
};

std::vector<AttentionBlock> list_blocks(const LocalAttention& attention) {
  const auto& query = attention.query;
  const int64_t window = attention.mask.window;
  // About what a CPU's cache holds, and enough to keep a GPU busy.
  const int64_t most_logits = query.is_cpu() ? 1 << 19 : 1 << 26;
  const int64_t length = attention.key.size(1);
  // Each row has documents of its own.
  const auto starts =
      attention.mask.starts.defined() ? dense_on_host(attention.mask.starts) : at::Tensor();
  const int64_t rows_at_once = starts.defined() ? 1 : query.size(0);
  const int64_t span = window > 0 ? std::min(window, length) : length;
  const int64_t step = std::clamp<int64_t>(most_logits / (rows_at_once * query.size(2) * span), 32,
                                           query.is_cpu() ? 64 : 512);
  std::vector<AttentionBlock> blocks;
  for (int64_t row = 0; row < query.size(0); row += rows_at_once) {
    for (const auto& run : attention.queries) {
      for (int64_t begin = run.begin; begin < run.end; begin += step) {
        const int64_t end = std::min(begin + step, run.end);
        int64_t first_key = window > 0 ? std::max<int64_t>(begin - window + 1, 0) : 0;
        if (starts.defined()) {
          const auto* own = starts.const_data_ptr<int64_t>() + row * length;
          first_key = std::clamp(*std::min_element(own + begin, own + end), first_key, begin);
        }
        blocks.push_back({{row, row + rows_at_once},
                          {begin, end},
                          count(attention.queries, begin),
                          {first_key, attention.is_causal ? end : length}});
      }
    }
  }
  // Run the widest blocks first, so that the later ones can reuse their memory.
  std::ranges::reverse(blocks);
  return blocks;
}

at::Tensor wide_zeros(at::IntArrayRef sizes, const at::Tensor& like) {
  return at::zeros(sizes, like.options().dtype(at::toOpMathType(like.scalar_type())));
}

/// The operands as [batch, heads, length, size], with a key for each head, and a block's weights.
class BlockArithmetic {
 public:
  explicit BlockArithmetic(const LocalAttention& attention)
      : attention_(attention),
        sum_dtype_(at::toOpMathType(attention.query.scalar_type())),
        // Most CPUs multiply faster in fp32, and a GPU in half precision.
        dtype_(attention.query.is_cpu() ? sum_dtype_ : attention.query.scalar_type()) {
    // Scaled first, or the products might be past the range of fp16.
    queries = by_head(attention.query) * attention.scale;
    keys = by_head(attention.key);
  }

  at::Tensor by_head(const at::Tensor& tensor) const {
    const auto heads = tensor.transpose(1, 2).to(dtype_);
    const int64_t group = attention_.query.size(2) / tensor.size(2);
    return group == 1 ? heads : heads.repeat_interleave(group, 1);
  }

  at::Tensor times(const at::Tensor& left, const at::Tensor& right) const {
    return left.to(dtype_).matmul(right);
  }

  at::Tensor logits(const AttentionBlock& block) const {
    auto products = times(block.of_queries(queries), block.of_keys(keys).mT());
    if (const auto& mask = attention_.mask; attention_.is_causal) {
      const auto visible =
          AttentionMask{mask.window, block.of_rows(mask.starts), block.of_rows(mask.padding)}
              .visible({block.queries.begin, block.queries.end}, {block.keys.begin, block.keys.end},
                       queries.device());
      products.add_(at::where(visible, 0.0, -INFINITY));
    } else if (attention_.bias.defined()) {
      products.add_(block.of_queries(
          attention_.bias.expand({queries.size(0), queries.size(1), queries.size(2), -1})));
    }
    return products;
  }

  at::Tensor weights(const AttentionBlock& block) const {
    // A bias may hide all keys from a query, which then gets zeros.
    return attention_.bias.defined() ? at::_safe_softmax(logits(block), -1, sum_dtype_)
                                     : logits(block).softmax(-1, sum_dtype_);
  }

  /// The factors that dropout gives the weights. Undefined if there is no dropout.
  at::Tensor factors(const AttentionBlock& block, const at::Tensor& weights) const {
    if (!attention_.dropout) {
      return {};
    }
    const auto& [rows, heads, key, all_heads, chance] = attention_.dropout.value();
    const Region region{
        intervals_of(block.of_rows(rows)), intervals_of(heads), {block.queries}, {block.keys}};
    const int64_t length = keys.size(2);
    const double kept = 1 - chance;
    auto values = at::empty_like(weights, at::MemoryFormat::Contiguous);
    fill_random(values, region, {region[0].back().end, all_heads, length, length}, key, 0,
                bernoulli_quantile(kept, kept > 0 ? 1 / kept : 0));
    return values;
  }

  at::Tensor queries;
  at::Tensor keys;

 private:
  const LocalAttention& attention_;
  at::ScalarType sum_dtype_;
  at::ScalarType dtype_;
};

at::Tensor dropped_out(const at::Tensor& values, const at::Tensor& factors) {
  return factors.defined() ? values * factors : values;
}

/// A call of the fused kernel, which is causal only where the queries and the keys begin together.
struct FusedPart {
  AttentionBlock block;
  bool is_causal;
};

/// A run of queries sees its own keys causally, and then all of the earlier ones.
std::vector<FusedPart> list_fused_parts(const LocalAttention& attention) {
  const Interval rows{0, attention.query.size(0)};
  if (!attention.is_causal) {
    return {{{rows, {0, attention.query.size(1)}, 0, {0, attention.key.size(1)}}, false}};
  }
  std::vector<FusedPart> parts;
  for (const auto& run : attention.queries) {
    const int64_t place = count(attention.queries, run.begin);
    parts.push_back({{rows, run, place, run}, true});
    if (run.begin > 0) {
      parts.push_back({{rows, run, place, {0, run.begin}}, false});
    }
  }
  return parts;
}

/// LibTorch's kernel assumes that a head's channels are adjacent.
at::Tensor as_dense_heads(const at::Tensor& tensor) {
  return (tensor.stride(3) == 1 ? tensor : tensor.contiguous()).transpose(1, 2);
}

AttentionArguments arguments_of(const LocalAttention& attention, const FusedPart& part) {
  return {.query = part.block.of_queries(as_dense_heads(attention.query)),
          .key = part.block.of_keys(as_dense_heads(attention.key)),
          .value = part.block.of_keys(as_dense_heads(attention.value)),
          .mask = attention.bias,
          .scale = attention.scale,
          .is_causal = part.is_causal};
}

Tensors run_fused_kernel(const AttentionArguments& call) {
  if (auto* const kernel = kernel_table().attention.find(at::kCPU, call)) {
    return kernel(call);
  }
  const auto mask = call.mask.defined() ? std::optional(call.mask) : std::nullopt;
  if (!call.gradient.defined()) {
    const auto [output, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
        call.query, call.key, call.value, 0, call.is_causal, mask, call.scale);
    return {output, logsumexp};
  }
  const auto [of_query, of_key, of_value] =
      at::_scaled_dot_product_flash_attention_for_cpu_backward(
          call.gradient, call.query, call.key, call.value, call.output, call.logsumexp, 0,
          call.is_causal, mask, call.scale);
  return {of_query, of_key, of_value};
}

}  // namespace

Intervals intervals_of(const at::Tensor& indices) {
  const auto values = dense_on_host(indices);
  Intervals set;
  for (const int64_t index : std::span(values.const_data_ptr<int64_t>(), values.numel())) {
    append(set, {index, index + 1});
  }
  return set;
}

at::Tensor LocalAttention::largest() const {
  const BlockArithmetic arithmetic(*this);
  auto result = wide_zeros(query.sizes().slice(0, 3), query);
  for (const auto& block : list_blocks(*this)) {
    block.of_queries(result.transpose(1, 2)).copy_(arithmetic.logits(block).amax(3));
  }
  return result;
}

at::Tensor LocalAttention::forward_in_blocks() const {
  const BlockArithmetic arithmetic(*this);
  const auto values = arithmetic.by_head(value);
  auto output = query.new_empty({query.size(0), query.size(1), query.size(2), value.size(3)});
  for (const auto& block : list_blocks(*this)) {
    const auto weights = arithmetic.weights(block);
    block.of_queries(output.transpose(1, 2))
        .copy_(arithmetic.times(dropped_out(weights, arithmetic.factors(block, weights)),
                                block.of_keys(values)));
  }
  return output;
}

Tensors LocalAttention::backward_in_blocks(const at::Tensor& gradient) const {
  const BlockArithmetic arithmetic(*this);
  const auto values = arithmetic.by_head(value);
  const auto upstream = arithmetic.by_head(gradient);
  Tensors sums;
  for (const auto* operand : {&query, &key, &value}) {
    sums.push_back(
        wide_zeros({query.size(0), operand->size(1), query.size(2), operand->size(3)}, query));
  }
  for (const auto& block : list_blocks(*this)) {
    const auto weights = arithmetic.weights(block);
    const auto factors = arithmetic.factors(block, weights);
    const auto of_output = block.of_queries(upstream);
    const auto of_dropped =
        arithmetic.times(of_output, block.of_keys(values).mT()).to(weights.scalar_type());
    const auto of_logits = at::_softmax_backward_data(dropped_out(of_dropped, factors), weights, -1,
                                                      weights.scalar_type());
    block.of_queries(sums[0].transpose(1, 2))
        .add_(arithmetic.times(of_logits, block.of_keys(arithmetic.keys)), scale);
    block.of_keys(sums[1].transpose(1, 2))
        .add_(arithmetic.times(of_logits.mT(), block.of_queries(arithmetic.queries)));
    block.of_keys(sums[2].transpose(1, 2))
        .add_(arithmetic.times(dropped_out(weights, factors).mT(), of_output));
  }
  for (auto& sum : std::span(sums).subspan(1)) {
    sum = key.size(2) == query.size(2) ? sum : sum.unflatten(2, {key.size(2), -1}).sum(3);
  }
  return sums;
}

Tensors LocalAttention::forward_fused() const {
  const auto output = wide_zeros(query.sizes(), query);
  const auto logsumexp = wide_zeros(query.sizes().slice(0, 3), query);
  for (const auto& part : list_fused_parts(*this)) {
    const auto results = run_fused_kernel(arguments_of(*this, part));
    const auto mixed = part.block.of_queries(output.transpose(1, 2));
    const auto sums = part.block.of_queries(logsumexp.transpose(1, 2));
    if (part.is_causal || !is_causal) {
      mixed.copy_(results[0]);
      sums.copy_(results[1]);
    } else {
      // Each set of keys counts by its share of the softmax's mass.
      mixed.lerp_(widened(results[0]), (results[1] - sums).sigmoid().unsqueeze(3));
      sums.copy_(at::logaddexp(sums, results[1]));
    }
  }
  return {output.to(query.scalar_type()), logsumexp};
}

Tensors LocalAttention::backward_fused(const at::Tensor& gradient, const at::Tensor& output,
                                       const at::Tensor& logsumexp) const {
  Tensors sums{wide_zeros(query.sizes(), query), wide_zeros(key.sizes(), key),
               wide_zeros(value.sizes(), value)};
  for (const auto& part : list_fused_parts(*this)) {
    const auto& block = part.block;
    auto call = arguments_of(*this, part);
    call.gradient = block.of_queries(as_dense_heads(gradient));
    call.output = block.of_queries(as_dense_heads(output));
    call.logsumexp = block.of_queries(logsumexp.transpose(1, 2));
    const auto terms = run_fused_kernel(call);
    block.of_queries(sums[0].transpose(1, 2)).add_(terms[0]);
    block.of_keys(sums[1].transpose(1, 2)).add_(terms[1]);
    block.of_keys(sums[2].transpose(1, 2)).add_(terms[2]);
  }
  return sums;
}

}  // namespace tessera::detail
