#pragma once

#include <tessera/training/checkpoint/checkpoint_format.h>

namespace tessera::detail {

/// What a rank holds of a tensor, as checksums.
struct PieceSums {
  static PieceSums of(const Piece& piece);

  int64_t region = 0;
  int64_t values = 0;
};

/// Throws on every rank if two ranks hold the same region of a tensor with other values. `shapes`
/// names the tensors of all ranks, and `held` has those of this one that are to be compared.
void check_replicas_agree(const World& world, const Shapes& shapes,
                          const std::map<std::string, PieceSums>& held);

}  // namespace tessera::detail
