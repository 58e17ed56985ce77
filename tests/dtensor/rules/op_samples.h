#pragma once

#include "support/draw.h"

namespace tessera::testing {

struct OpCase {
  std::string name;
  Tensors inputs;
  Computation computation;
};

/// Makes a case from some choices. It may be one that the plain op refuses.
using OpSampler = std::function<OpCase(Draw& draw)>;

using Call = Tensors (*)(const Tensors& x, Draw& draw);

inline Tensors listed(const at::Tensor& tensor) {
  return {tensor};
}
inline Tensors listed(Tensors tensors) {
  return tensors;
}
template <typename... Parts>
Tensors listed(const std::tuple<Parts...>& tuple) {
  return std::apply([](const auto&... tensors) { return Tensors{tensors...}; }, tuple);
}

/// A pattern for each input. A letter is a size, which may be 0 unless it is a capital, and a digit
/// is itself. "*" is one shape of up to three dims, and a leading "~" broadcasts to the rest.
/// Inputs are real, or end in "?" for booleans or in ":n" for indices below n.
OpSampler sampler(const char* patterns, const char* text, Call call);

#define OP(patterns, ...)         \
  sampler(patterns, #__VA_ARGS__, \
          [](const Tensors& x, [[maybe_unused]] Draw& draw) { return listed(__VA_ARGS__); })

inline at::Tensor constant(const at::Tensor& tensor) {
  return tensor.detach();
}

/// Ops that have no rule of their own, and so decompose or take the fallback.
std::vector<OpSampler> other_samplers();
/// Those, and calls written out for ops whose arguments depend on each other.
std::vector<OpSampler> written_samplers();
/// A call made from the schema of each elementwise overload, with its in-place and list variants.
std::vector<OpSampler> elementwise_samplers();

}  // namespace tessera::testing
