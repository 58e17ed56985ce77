#pragma once

#include <tessera/plans/autocast.h>
#include <tessera/plans/module.h>
#include <tessera/runtime/support/rounded_lookups.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {

/// The dtype of the hidden states between the layers of a model whose weights are `stored`. Under
/// bf16 it is bf16 on every mesh, so they can travel in it and keep the values of one process.
/// fp16 has too small a range for that.
inline at::ScalarType hidden_dtype(c10::Device device, at::ScalarType stored) {
  return stored == at::kFloat && Autocast::current(device) == at::kBFloat16 ? at::kBFloat16
                                                                            : stored;
}

/// The rows of `table` for `tokens` as hidden states, for a model whose other weights are `stored`.
inline at::Tensor look_up(const nn::Embedding& table, const at::Tensor& tokens,
                          at::ScalarType stored) {
  const auto dtype = hidden_dtype(table->weight.device(), stored);
  const ScopedValue rounding(rounded_lookup_dtype,
                             dtype != stored ? std::optional(dtype) : std::nullopt);
  return table(tokens).to(dtype);
}

}  // namespace tessera::detail
