#pragma once

#include <tessera/runtime/comm/backend.h>

namespace tessera::detail {

/// Messages as one tensor of bytes, for a backend that takes nothing else. Where they already lie
/// that way in memory, it is that memory, and nothing is copied.
class FlatBuffer {
 public:
  /// Each message has the room of its entry in `sizes`.
  FlatBuffer(std::vector<Message> messages, std::vector<int64_t> sizes, at::Device device);

  const at::Tensor& bytes() const { return bytes_; }

  /// Fills the buffer from the messages, and the room that is left with zeros.
  void pack() const;
  /// The same from others of equal shapes.
  void pack(const std::vector<Message>& sources) const;
  void unpack() const;

 private:
  std::vector<Message> messages_;
  std::vector<int64_t> sizes_;
  at::Tensor bytes_;
  bool is_in_place_;
};

/// Room that keeps the next message aligned for any dtype.
int64_t padded_size(const Message& message);

}  // namespace tessera::detail
