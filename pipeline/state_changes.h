#pragma once

#include <tessera/pipeline/holdings.h>

namespace tessera::detail {

/// What one step does to the model besides its gradients. One process runs the model once a step,
/// so a buffer must get the same values from each micro-batch and on each mesh that holds it.
class StateChanges {
 public:
  explicit StateChanges(const Holdings& holdings);

  /// Must follow each forward pass of a stage.
  void note_pass(int64_t micro_batch);

  /// What the other meshes need to know, as equally many numbers on every rank.
  Sizes report() const;
  /// Throws on every rank if the step's result is not that of one process. `reports` has that of
  /// each mesh. Buffers that only other meshes have written are released here.
  void check(const std::vector<std::span<const int64_t>>& reports, const Mailbox& mailbox) const;

 private:
  struct Buffer {
    size_t entry;
    uint64_t version;
    /// A fingerprint, once the step has written it.
    std::optional<uint64_t> values;
  };

  const Holdings& holdings_;
  std::vector<Buffer> buffers_;
  /// The entry of a buffer that a later micro-batch has changed, or -1.
  int64_t rewritten_ = -1;
};

}  // namespace tessera::detail
