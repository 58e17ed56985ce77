#pragma once

#include <array>

#include <c10/core/ScalarType.h>

#include <tessera/runtime/support/collective.h>

namespace tessera::detail {

/// What every rank of a group must agree on, in a form that can be sent as bytes.
struct Call {
  Collective kind;
  ReduceOp op;
  c10::ScalarType dtype;
  bool is_in_backward;
  /// Such a call sends nothing through the host, where the members compare it.
  bool uses_nccl;
  int64_t bytes;
  /// Stands for the shapes and layouts of the tensors, and for the module.
  uint64_t tag;
  /// Sums to zero over the members if each expects of every other the size that it is sent.
  uint64_t balance;
  /// A hash of the claims that the call carries. A difference in it does not stop the collective.
  uint64_t claims;

  // The rest is only shown.
  /// Counts the group's collectives.
  int64_t sequence;
  /// Of this rank's first tensor.
  int64_t dims;
  std::array<int64_t, 5> sizes;
  std::array<char, 32> axis;
  /// The op and the module.
  std::array<char, 104> origin;
};

std::string describe(const Call& call);

}  // namespace tessera::detail
