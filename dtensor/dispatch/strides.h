#pragma once

#include <tessera/dtensor/rules/signature.h>

// The strides that an op's results have in one process.

namespace tessera::detail {

/// The results on meta tensors that have the operands' global shapes and strides.
Tensors run_on_meta(const c10::OperatorHandle& op, torch::jit::Stack arguments);

/// Strides whose order the results follow, or none if they are contiguous. As in LibTorch, that is
/// the memory format's, or else the operands'.
std::optional<Sizes> memory_order(const c10::OperatorHandle& op, const Signature& signature,
                                  const BoundCall& call);

}  // namespace tessera::detail
