#pragma once

#include <tessera/runtime/comm/backend.h>

namespace tessera::detail {

/// Messages as one tensor of bytes, for a backend that takes nothing else. Where they already lie
/// that way in memory, it is that memory, and nothing is copied.
class FlatBuffer {
 public:
  /// `sizes` has the bytes that are reserved for each message, padding included.
  FlatBuffer(std::vector<Message> messages, std::vector<int64_t> sizes, at::Device device);

  const at::Tensor& bytes() const { return bytes_; }

  /// Copies the messages into the buffer, and fills the padding with zeros.
  void pack() const;
  /// Packs `sources` instead, which must be shaped as the buffer's own messages are.
  void pack(const std::vector<Message>& sources) const;
  void unpack() const;

 private:
  std::vector<Message> messages_;
  std::vector<int64_t> sizes_;
  at::Tensor bytes_;
  bool is_in_place_;
};

/// The message's size in bytes, rounded up so that the next message is aligned for any dtype.
int64_t padded_size(const Message& message);

}  // namespace tessera::detail
