#pragma once

#include <vector>

#include <c10/core/TensorImpl.h>

namespace tessera::detail {

/// Notices writes through the plain tensors that `to_local` has handed out, by their versions.
class LocalWrites {
 public:
  void watch(const c10::VariableVersion& version);
  /// Counts a write that no version shows, such as one through a raw pointer.
  void add() { ++retired_; }
  /// It rises with each such write. Ranks may count differently.
  uint64_t count() const;
  /// Whether any of those tensors is still alive.
  bool may_rise() const;

 private:
  struct Watched {
    uint32_t rise() const { return version.current_version() - first; }

    c10::VariableVersion version;
    uint32_t first;
  };

  std::vector<Watched> watched_;
  /// The rises of versions that no tensor has any more.
  uint64_t retired_ = 0;
};

}  // namespace tessera::detail
