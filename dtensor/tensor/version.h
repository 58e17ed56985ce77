#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace tessera::detail {

/// The answer to "has this tensor changed?", for plain and distributed ones: it rises with each
/// write in place. LibTorch's `_version()` alone misses the writes that are made below autograd.
/// Zero for an undefined tensor.
uint64_t version_of(const at::Tensor& tensor);

/// Counts the writes to the memory of one distributed tensor, which all its views share.
class WriteCount {
 public:
  /// Counts a write by an op. Every rank must call it, even one whose shard is empty.
  void add_op() { ++by_ops_; }
  /// Counts from now on the writes to a plain tensor on this memory, such as `to_local` gives.
  void watch(const c10::VariableVersion& version);
  /// Counts a write that may have happened unseen, such as one through a raw pointer.
  void add_unseen() { ++retired_; }

  /// A copy of the values is current while this stays the same. Ranks may count differently.
  uint64_t total() const;
  /// The writes by ops alone. This count is equal on all ranks, so a collective may depend on it.
  uint64_t by_ops() const { return by_ops_; }
  /// Whether `total` can rise with none of our code running, since a watched tensor is alive.
  bool may_rise() const;

 private:
  struct Watched {
    uint32_t rise() const { return version.current_version() - first; }

    c10::VariableVersion version;
    uint32_t first;
  };

  uint64_t by_ops_ = 0;
  std::vector<Watched> watched_;
  /// The writes from `add_unseen`, and those counted by versions that are no longer watched.
  uint64_t retired_ = 0;
};

}  // namespace tessera::detail
