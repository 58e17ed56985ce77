#include <ATen/ATen.h>

#include <tessera/models/attention_context.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {

void KeyValueCache::update(int64_t layer, at::Tensor& key, at::Tensor& value) {
  auto& [keys, values] = layers_[layer];
  if (next_index.defined()) {
    TESSERA_CHECK(keys.defined(), "KeyValueCache: pass the prompt before next_index is set.");
    key = keys.index_copy_(1, next_index, key);
    value = values.index_copy_(1, next_index, value);
    return;
  }
  TESSERA_CHECK(
      !keys.defined(),
      "KeyValueCache: it has a prompt already. A pipeline must take the batch as one micro-batch.");
  const int64_t room = capacity_ - key.size(1);
  TESSERA_CHECK(room >= 0, "KeyValueCache: a prompt of {} tokens is above the capacity of {}.",
                key.size(1), capacity_);
  keys = at::constant_pad_nd(key, {0, 0, 0, 0, 0, room});
  values = at::constant_pad_nd(value, {0, 0, 0, 0, 0, room});
}

}  // namespace tessera::models
