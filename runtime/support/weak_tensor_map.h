#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include <ATen/core/Tensor.h>

namespace tessera::detail {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// Keeps a value beside a tensor, for as long as the tensor lives. Any thread may use it.
template <typename Value>
class WeakTensorMap {
 public:
  void set(const at::Tensor& tensor, Value value) {
    const std::scoped_lock lock(mutex_);
    if (entries_.size() >= next_sweep_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.first.expired(); });
      next_sweep_ = 2 * entries_.size();
    }
    entries_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                              std::pair(WeakTensor(tensor.getIntrusivePtr()), std::move(value)));
  }

  std::optional<Value> find(const at::Tensor& tensor) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(tensor.unsafeGetTensorImpl());
    return found != entries_.end() ? std::optional(found->second.second) : std::nullopt;
  }

 private:
  mutable std::mutex mutex_;
  /// The weak pointer keeps a later tensor from getting the same address.
  std::unordered_map<const void*, std::pair<WeakTensor, Value>> entries_;
  size_t next_sweep_ = 0;
};

}  // namespace tessera::detail
