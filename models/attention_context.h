#pragma once

#include <map>

#include <tessera/dtensor/attention.h>
#include <tessera/models/rope.h>

namespace tessera::models {

class AttentionImpl;

/// The keys and values of the tokens so far, for each layer. They stay sharded as attention left
/// them. Their shape is fixed, so each new token reuses the cached sharding decisions.
class KeyValueCache {
 public:
  /// `capacity` counts the tokens of a row, its prompt included.
  explicit KeyValueCache(int64_t capacity) : capacity_(capacity) {}

  /// Stores the layer's new keys and values. After the prompt, it also sets `key` and `value` to
  /// the layer's whole cache.
  void update(int64_t layer, at::Tensor& key, at::Tensor& value);

  /// Undefined during the pass over the prompt. Each later pass takes one token, and this tensor of
  /// shape [1] is its index in the cache.
  at::Tensor next_index;

 private:
  int64_t capacity_;
  std::map<int64_t, std::pair<at::Tensor, at::Tensor>> layers_;
};

/// What every block needs to know about the sequences of one pass.
struct AttentionContext {
  /// Sees a layer's rotated queries and keys.
  using Observer = std::function<void(AttentionImpl& layer, const at::Tensor& query,
                                      const at::Tensor& key, const AttentionMask& mask)>;

  int64_t length = 0;
  /// [length] or [batch, length].
  at::Tensor positions;
  /// The mask that all layers share. Each adds its own sliding window.
  AttentionMask mask;
  /// One for each kind of RoPE that the model has.
  std::vector<Rotation> rotations;
  std::shared_ptr<KeyValueCache> cache;
  std::vector<Observer> observers;
};

}  // namespace tessera::models
