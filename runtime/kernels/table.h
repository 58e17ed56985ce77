#pragma once

#include <tessera/runtime/kernels/adam.h>
#include <tessera/runtime/kernels/cross_entropy.h>
#include <tessera/runtime/kernels/fused.h>
#include <tessera/runtime/kernels/random_field.h>
#include <tessera/runtime/kernels/row.h>
#include <tessera/runtime/kernels/squares.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// The arguments of `mm`, `bmm` or `addmm`, in one dtype: `beta * addend + alpha * left * right`.
struct ProductArguments {
  at::Tensor left;
  at::Tensor right;
  /// Defined only for `addmm`.
  at::Tensor addend;
  at::Scalar beta = 1;
  at::Scalar alpha = 1;
  /// If defined, a kernel may put the product there, or with `adds` add it, and then returns it.
  at::Tensor destination;
  bool adds = false;
};

/// The arguments of `_scaled_dot_product_flash_attention_for_cpu` or its backward, with no dropout.
struct AttentionArguments {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;
  std::optional<double> scale;
  bool is_causal;
  /// These three are defined only in backward.
  at::Tensor gradient;
  at::Tensor output;
  at::Tensor logsumexp;
};

/// All of Tessera's kernels for one rank's tensors, by op and device. A sharding rule says where an
/// op runs and this table says how, so changing either leaves the other as it is.
struct KernelTable {
  // These replace LibTorch's kernels on the shards of distributed tensors.

  /// `suits` sees the global shapes, so that every mesh picks the same kernel and gets its bits.
  /// `run` must therefore take any shards of operands that suit it.
  KernelRow<at::Tensor(const ProductArguments&)> product;
  KernelRow<Tensors(const AttentionArguments&)> attention;

  // These are Tessera's own ops. The portable versions document their arguments.

  KernelRow<decltype(rms_norm_by_ops)> rms_norm{rms_norm_by_ops};
  KernelRow<decltype(rms_norm_backward_by_ops)> rms_norm_backward{rms_norm_backward_by_ops};
  KernelRow<decltype(add_rms_norm_by_ops)> add_rms_norm{add_rms_norm_by_ops};
  KernelRow<decltype(add_rms_norm_backward_by_ops)> add_rms_norm_backward{
      add_rms_norm_backward_by_ops};
  KernelRow<decltype(swiglu_by_ops)> swiglu{swiglu_by_ops};
  KernelRow<decltype(swiglu_backward_by_ops)> swiglu_backward{swiglu_backward_by_ops};
  KernelRow<decltype(rotate_by_ops)> rotate{rotate_by_ops};
  KernelRow<decltype(logit_statistics_by_ops)> logit_statistics{logit_statistics_by_ops};
  KernelRow<decltype(logit_gradient_by_ops)> logit_gradient{logit_gradient_by_ops};
  KernelRow<decltype(fill_random_by_ops)> fill_random{fill_random_by_ops};
  KernelRow<decltype(dropout_by_ops)> dropout{dropout_by_ops};
  KernelRow<decltype(sum_of_squares_by_ops)> sum_of_squares{sum_of_squares_by_ops};
  KernelRow<decltype(adam_by_ops)> adam{adam_by_ops};
};

/// The process's table, which starts with the kernels of each device that is built in.
KernelTable& kernel_table();

}  // namespace tessera::detail
