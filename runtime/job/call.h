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
  /// An NCCL call is still compared over the CPU backend, but sends no data there.
  bool uses_nccl;
  int64_t bytes;
  /// A hash of the tensors' shapes and layouts, and of the running module's name.
  uint64_t tag;
  /// The hashes of the sizes sent, less the hashes of the sizes expected. It sums to zero over the
  /// members if every receiver expects the size that it is sent.
  uint64_t balance;
  /// A hash of the claims that the call carries. A difference in it does not stop the collective.
  uint64_t claims;

  // The remaining fields are not compared. They describe the call in errors and in the history.
  /// Counts the group's collectives.
  int64_t sequence;
  /// The number of dims of this rank's first tensor. `sizes` has the first few.
  int64_t dims;
  std::array<int64_t, 5> sizes;
  std::array<char, 32> axis;
  /// The op and the module.
  std::array<char, 104> origin;
};

std::string describe(const Call& call);

}  // namespace tessera::detail
