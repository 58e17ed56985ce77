#pragma once

#include <tessera/dtensor/rules/operands.h>

namespace tessera::detail {

/// Returns the op's one result, or an undefined tensor to leave the call to LibTorch.
using Interceptor = std::function<at::Tensor(const c10::OperatorHandle& op, const OpCall& call)>;

/// Shows `interceptor` each call of "aten::`name`" that would reach our kernel, above autograd.
/// There the op is still whole, though LibTorch makes it of others, and has no gradient yet.
void intercept(const char* name, const Interceptor& interceptor);

}  // namespace tessera::detail
