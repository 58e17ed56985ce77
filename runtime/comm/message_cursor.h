#pragma once

#include <tessera/runtime/comm/backend.h>

namespace tessera::detail {

/// Walks the bytes of a message of CPU tensors in place, so that no staging copy is needed.
class MessageCursor {
 public:
  explicit MessageCursor(const Message& message);
  /// Fences any streaming stores. Until then, other threads may not see what the cursor wrote.
  ~MessageCursor();

  int64_t remaining() const { return remaining_; }
  /// How many of the next bytes are adjacent in memory.
  int64_t adjacent() const { return std::ssize(spans_[next_]); }
  /// Steps over `bytes`, at most `adjacent()`, and returns where they are.
  std::byte* take(int64_t bytes);
  /// Steps over up to `limit` bytes, and returns a cursor for them.
  MessageCursor split(int64_t limit);

  /// Copy up to `limit` bytes out of the message, or into it.
  void read(std::byte* destination, int64_t limit);
  void write(const std::byte* source, int64_t limit);
  void write(MessageCursor& source, int64_t limit);
  /// Writes the call's reduction of `inputs`, and the same to `copy`, which may be one of them.
  void write_reduced(const Call& call, std::span<const std::byte* const> inputs, int64_t bytes,
                     std::byte* copy = nullptr);

 private:
  explicit MessageCursor(bool streams) : remaining_(0), streams_(streams) {}

  void add_spans(std::byte* data, at::IntArrayRef sizes, at::IntArrayRef strides,
                 int64_t element_bytes, int64_t span_bytes);

  c10::SmallVector<std::span<std::byte>, 4> spans_;
  size_t next_ = 0;
  int64_t remaining_;
  /// Whether the message is large enough to be written past the cache.
  bool streams_;
};

}  // namespace tessera::detail
