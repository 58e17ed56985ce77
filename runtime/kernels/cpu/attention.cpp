#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <tessera/runtime/kernels/cpu/attention.h>
#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/kernels/cpu/kernels.h>
#include <tessera/runtime/kernels/cpu/product.h>
#include <tessera/runtime/kernels/cpu/softmax.h>
#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {
namespace {

/// Queries in a block. Fewer would pack the keys too often, and more would compute too many logits
/// that a causal mask discards.
constexpr int64_t kQueriesAtOnce = 48;
/// A logit is summed this many channels at a time. A long sum in fp32 loses digits, and exp turns a
/// logit's absolute error into its weight's relative error.
constexpr int64_t kChannelsAtOnce = 32;

/// Some queries of one head, and the keys that any of them sees.
class QueryBlock {
 public:
  QueryBlock(const CpuAttention& attention, int64_t batch, int64_t head, int64_t first)
      : attention_(attention),
        batch_(batch),
        head_(head),
        first_(first),
        rows_(std::min(kQueriesAtOnce, attention.query.size(2) - first)) {}

  /// This block's rows of a tensor that is shaped as the queries are, and of one as the keys are.
  Matrix of_queries(const at::Tensor& tensor) const {
    return Matrix::of(tensor, {batch_, head_}).rows_from(first_, rows_);
  }
  Matrix of_keys(const at::Tensor& tensor) const {
    const int64_t group = attention_.query.size(1) / tensor.size(1);
    return Matrix::of(tensor, {batch_, head_ / group}).rows_from(0, seen_by(rows_ - 1));
  }

  /// `queries * keys^T * scale` in `room`, with zeros for the keys that a query does not see.
  Matrix pair_up(std::vector<float>& room, const at::Tensor& queries, const at::Tensor& keys,
                 float scale) const {
    const int64_t columns = seen_by(rows_ - 1);
    room.resize(std::max<size_t>(room.size(), rows_ * columns));
    const Matrix pairs{room.data(), rows_, columns, columns};
    multiply(pairs, of_queries(queries), of_keys(keys).t(),
             {.scale = scale, .longest_sum = kChannelsAtOnce});
    for (int64_t row = 0; row < rows_; ++row) {
      std::fill(pairs.at(row, seen_by(row)), pairs.at(row, columns), 0);
    }
    return pairs;
  }

  Matrix logits(std::vector<float>& room) const {
    const auto pairs = pair_up(room, attention_.query, attention_.key, attention_.scale);
    if (attention_.mask.defined()) {
      const auto terms = of_queries(attention_.mask);
      for (int64_t row = 0; row < rows_; ++row) {
        for (int64_t column = 0, end = seen_by(row); column < end; ++column) {
          *pairs.at(row, column) += *terms.at(row, column);
        }
      }
    }
    return pairs;
  }

  std::span<float> seen(const Matrix& pairs, int64_t row) const {
    return {pairs.at(row), pairs.at(row, seen_by(row))};
  }

 private:
  int64_t seen_by(int64_t row) const {
    const int64_t keys = attention_.key.size(2);
    return attention_.is_causal ? std::min(first_ + row + 1, keys) : keys;
  }

  const CpuAttention& attention_;
  int64_t batch_;
  int64_t head_;
  int64_t first_;
  int64_t rows_;
};

/// An empty tensor shaped as `like`, but stored as [batch, length, heads, size], as the gradients
/// of LibTorch's kernel are.
at::Tensor with_heads_inside(const at::Tensor& like) {
  return like.new_empty({like.size(0), like.size(2), like.size(1), like.size(3)}).transpose(1, 2);
}

std::array<int64_t, 4> logit_sizes(const AttentionArguments& call) {
  return {call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)};
}

/// Whether our kernel takes this call. Any other is left to LibTorch, to compute or to refuse. In
/// half precision LibTorch rounds the attention weights, so ours would give other numbers.
bool suits_own_attention(const AttentionArguments& call) {
  const auto& query = call.query;
  const auto& key = call.key;
  if (query.dim() != 4 || key.dim() != 4) {
    return false;
  }
  const auto fits = [](const at::Tensor& tensor, at::IntArrayRef sizes) {
    return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.numel() > 0 &&
           tensor.sizes() == sizes;
  };
  const std::array key_sizes{query.size(0), key.size(1), key.size(2), query.size(3)};
  const auto& mask = call.mask;
  return fits(query, query.sizes()) && fits(key, key_sizes) && fits(call.value, key_sizes) &&
         query.size(1) % key.size(1) == 0 &&
         (!mask.defined() ||
          (fits(mask, mask.sizes()) && at::is_expandable_to(mask.sizes(), logit_sizes(call)))) &&
         (!call.logsumexp.defined() ||
          (fits(call.gradient, query.sizes()) && fits(call.output, query.sizes()) &&
           fits(call.logsumexp, query.sizes().slice(0, 3)))) &&
         CpuKernels::choose().own_softmax;
}

Tensors attend_with_own_kernel(const AttentionArguments& call) {
  const CpuAttention attention{
      .query = call.query.resolve_neg(),
      .key = call.key.resolve_neg(),
      .value = call.value.resolve_neg(),
      .mask = call.mask.defined() ? call.mask.resolve_neg().expand(logit_sizes(call)) : call.mask,
      .scale = static_cast<float>(call.scale.value_or(1 / std::sqrt(call.query.size(3)))),
      .is_causal = call.is_causal};
  return call.logsumexp.defined()
             ? attention.backward(call.gradient.resolve_neg(), call.output.resolve_neg(),
                                  call.logsumexp.resolve_neg())
             : attention.forward();
}

}  // namespace

void add_cpu_attention(KernelTable& table) {
  table.attention.add(at::kCPU, {attend_with_own_kernel, suits_own_attention});
}

Tensors CpuAttention::forward() const {
  const bool keeps_order = query.is_non_overlapping_and_dense() && query.stride(3) == 1;
  const auto output = keeps_order ? at::empty_like(query) : with_heads_inside(query);
  const auto logsumexp = with_heads_inside(query.slice(3, 0, 1));
  const int64_t heads = query.size(1);
  for_each_task(query.size(0) * heads, [&](int64_t task) {
    std::vector<float> room;
    for (int64_t first = 0; first < query.size(2); first += kQueriesAtOnce) {
      const QueryBlock block(*this, task / heads, task % heads, first);
      const auto weights = block.logits(room);
      const auto sums = block.of_queries(logsumexp);
      std::array<float, kQueriesAtOnce> inverses{};
      for (int64_t row = 0; row < weights.rows; ++row) {
        const auto logits = block.seen(weights, row);
        const float shift = softmax_shift(logits);
        const auto mass = static_cast<float>(exponentiate(logits, shift, logits.data()));
        // As in LibTorch, a query whose logits are all -inf gets zeros.
        *sums.at(row) = mass == 0 ? 0 : shift + std::log(mass);
        inverses[row] = mass == 0 ? 0 : 1 / mass;
      }
      const auto mixed = block.of_queries(output);
      multiply(mixed, weights, block.of_keys(value));
      for (int64_t row = 0; row < mixed.rows; ++row) {
        for (float& element : std::span(mixed.at(row), mixed.columns)) {
          element *= inverses[row];
        }
      }
    }
  });
  return {output, logsumexp.squeeze(3)};
}

Tensors CpuAttention::backward(const at::Tensor& gradient, const at::Tensor& output,
                               const at::Tensor& logsumexp) const {
  const auto of_query = with_heads_inside(query);
  const auto of_key = with_heads_inside(key).zero_();
  const auto of_value = with_heads_inside(value).zero_();
  const auto all_means = (gradient * output).sum(3, /*keepdim=*/true);
  const auto all_shifts = logsumexp.unsqueeze(3);
  const int64_t kv_heads = key.size(1);
  const int64_t group = query.size(1) / kv_heads;
  // The query heads of one KV head add to the same key and value gradients, so they share a thread.
  for_each_task(query.size(0) * kv_heads, [&](int64_t task) {
    std::array<std::vector<float>, 2> rooms;
    for (int64_t member = 0; member < group; ++member) {
      for (int64_t first = 0; first < query.size(2); first += kQueriesAtOnce) {
        const QueryBlock block(*this, task / kv_heads, task % kv_heads * group + member, first);
        const auto weights = block.logits(rooms[0]);
        const auto of_logits = block.pair_up(rooms[1], gradient, value, 1);
        const auto shifts = block.of_queries(all_shifts);
        const auto means = block.of_queries(all_means);
        for (int64_t row = 0; row < weights.rows; ++row) {
          exponentiate(block.seen(weights, row), *shifts.at(row), weights.at(row));
          softmax_backward(block.seen(of_logits, row), weights.at(row), *means.at(row));
        }
        multiply(block.of_queries(of_query), of_logits, block.of_keys(key), {.scale = scale});
        multiply(block.of_keys(of_key), of_logits.t(), block.of_queries(query),
                 {.scale = scale, .adds = true});
        multiply(block.of_keys(of_value), weights.t(), block.of_queries(gradient), {.adds = true});
      }
    }
  });
  return {of_query, of_key, of_value};
}

}  // namespace tessera::detail
