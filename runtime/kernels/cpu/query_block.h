#pragma once

#include <tessera/runtime/kernels/cpu/attention.h>

namespace tessera::detail {

/// One thread's piece of attention: a few of the queries that share a KV head, against all the keys
/// that they see. The queries of a KV head are counted by position, and then by query head.
struct QueryBlock {
  /// All are [batch, heads, length, ...].
  struct Gradients {
    at::Tensor of_output;
    at::Tensor output;
    at::Tensor logsumexp;
    at::Tensor of_query;
    at::Tensor of_key;
    at::Tensor of_value;
  };

  /// How many blocks each KV head has.
  static int64_t count(const CpuAttention& attention);

  /// Writes this block's rows of both. `logsumexp` is [batch, heads, length, 1].
  void forward(const at::Tensor& output, const at::Tensor& logsumexp) const;
  /// Writes this block's rows of `of_query`, and adds to `of_key` and `of_value`.
  void backward(const Gradients& gradients) const;

  const CpuAttention& attention;
  int64_t batch;
  int64_t kv_head;
  int64_t index;
};

}  // namespace tessera::detail
