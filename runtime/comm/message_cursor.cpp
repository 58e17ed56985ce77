#include <cstring>

#include <tessera/runtime/comm/message_cursor.h>
#include <tessera/runtime/comm/reduce_kernel.h>
#include <tessera/runtime/comm/streaming.h>

namespace tessera::detail {
namespace {

/// `reduce_arrays` with streaming stores. Each small block is reduced into `copy`, or else a local
/// buffer, and streamed to `output` while it is still in the L1 cache.
void reduce_streaming(std::byte* output, std::byte* copy, std::span<const std::byte* const> inputs,
                      int64_t bytes, const Call& call) {
  constexpr int64_t kBlockBytes = 1024;
  alignas(64) std::array<std::byte, kBlockBytes> block;
  c10::SmallVector<const std::byte*, 16> next(inputs.begin(), inputs.end());
  for (int64_t done = 0; done < bytes; done += kBlockBytes) {
    const int64_t length = std::min(kBlockBytes, bytes - done);
    std::byte* sums = copy != nullptr ? copy + done : block.data();
    reduce_arrays(sums, next, length, call.dtype, call.op);
    copy_streaming(output + done, sums, length);
    for (auto& input : next) {
      input += length;
    }
  }
}

}  // namespace

MessageCursor::MessageCursor(const Message& message)
    : remaining_(byte_size(message)), streams_(is_worth_streaming(remaining_)) {
  for (const auto& piece : message) {
    if (piece.numel() == 0) {
      continue;
    }
    int64_t outer = piece.dim();
    int64_t adjacent = 1;
    while (outer > 0 && (piece.size(outer - 1) == 1 || piece.stride(outer - 1) == adjacent)) {
      adjacent *= piece.size(--outer);
    }
    add_spans(static_cast<std::byte*>(piece.data_ptr()), piece.sizes().slice(0, outer),
              piece.strides(), piece.element_size(), adjacent * piece.element_size());
  }
}

MessageCursor::~MessageCursor() {
  if (streams_) {
    finish_streaming();
  }
}

void MessageCursor::add_spans(std::byte* data, at::IntArrayRef sizes, at::IntArrayRef strides,
                              int64_t element_bytes, int64_t span_bytes) {
  if (sizes.empty()) {
    spans_.emplace_back(data, span_bytes);
    return;
  }
  for (int64_t index = 0; index < sizes[0]; ++index) {
    add_spans(data + index * strides[0] * element_bytes, sizes.slice(1), strides.slice(1),
              element_bytes, span_bytes);
  }
}

std::byte* MessageCursor::take(int64_t bytes) {
  auto& span = spans_[next_];
  std::byte* data = span.data();
  span = span.subspan(bytes);
  next_ += span.empty() ? 1 : 0;
  remaining_ -= bytes;
  return data;
}

MessageCursor MessageCursor::split(int64_t limit) {
  MessageCursor part(streams_);
  while (part.remaining_ < limit && remaining_ > 0) {
    const int64_t bytes = std::min(adjacent(), limit - part.remaining_);
    part.spans_.emplace_back(take(bytes), bytes);
    part.remaining_ += bytes;
  }
  return part;
}

void MessageCursor::read(std::byte* destination, int64_t limit) {
  for (int64_t done = 0; done < limit && remaining_ > 0;) {
    const int64_t bytes = std::min(adjacent(), limit - done);
    std::memcpy(destination + done, take(bytes), bytes);
    done += bytes;
  }
}

void MessageCursor::write(const std::byte* source, int64_t limit) {
  for (int64_t done = 0; done < limit && remaining_ > 0;) {
    const int64_t bytes = std::min(adjacent(), limit - done);
    // An all-gather in place finds this rank's own part where it belongs.
    if (std::byte* target = take(bytes); target != source + done) {
      streams_ ? copy_streaming(target, source + done, bytes)
               : void(std::memcpy(target, source + done, bytes));
    }
    done += bytes;
  }
}

void MessageCursor::write(MessageCursor& source, int64_t limit) {
  for (int64_t done = 0; done < limit && source.remaining() > 0;) {
    const int64_t bytes = std::min(source.adjacent(), limit - done);
    write(source.take(bytes), bytes);
    done += bytes;
  }
}

void MessageCursor::write_reduced(const Call& call, std::span<const std::byte* const> inputs,
                                  int64_t bytes, std::byte* copy) {
  c10::SmallVector<const std::byte*, 16> next(inputs.begin(), inputs.end());
  for (int64_t done = 0; done < bytes;) {
    const int64_t length = std::min(adjacent(), bytes - done);
    std::byte* output = take(length);
    if (streams_) {
      reduce_streaming(output, copy != nullptr ? copy + done : nullptr, next, length, call);
    } else {
      reduce_arrays(output, next, length, call.dtype, call.op);
      if (copy != nullptr) {
        std::memcpy(copy + done, output, length);
      }
    }
    for (auto& input : next) {
      input += length;
    }
    done += length;
  }
}

}  // namespace tessera::detail
