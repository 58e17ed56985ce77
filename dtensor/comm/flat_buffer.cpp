#include <numeric>

#include <ATen/ATen.h>

#include <tessera/dtensor/comm/flat_buffer.h>

namespace tessera::detail {
namespace {

/// The messages' own memory, if they fill their rooms and follow each other in one storage.
at::Tensor own_memory(const std::vector<Message>& messages, const std::vector<int64_t>& sizes) {
  at::Tensor first;
  int64_t start = 0;
  int64_t length = 0;
  for (size_t index = 0; index < messages.size(); ++index) {
    if (byte_size(messages[index]) != sizes[index]) {
      return {};
    }
    for (const auto& piece : messages[index]) {
      if (piece.numel() == 0) {
        continue;
      }
      const int64_t offset = piece.storage_offset() * piece.element_size();
      if (!first.defined()) {
        first = piece;
        start = offset;
      }
      if (!piece.is_contiguous() || !piece.is_alias_of(first) || offset != start + length) {
        return {};
      }
      length += piece.numel() * piece.element_size();
    }
  }
  return first.defined() ? at::empty({0}, first.options().dtype(at::kByte))
                               .set_(first.storage(), start, {length}, {1})
                         : first;
}

/// Calls `visit` with each piece and the part of `bytes` that stands for it.
template <typename Visit>
void for_each_piece(const Message& message, const at::Tensor& bytes, int64_t offset, Visit visit) {
  for (const auto& piece : message) {
    if (piece.numel() > 0) {
      auto* data = bytes.data_ptr<uint8_t>() + offset;
      visit(piece, at::from_blob(data, piece.sizes(), bytes.options().dtype(piece.dtype())));
      offset += piece.numel() * piece.element_size();
    }
  }
}

}  // namespace

FlatBuffer::FlatBuffer(std::vector<Message> messages, std::vector<int64_t> sizes, at::Device device)
    : messages_(std::move(messages)),
      sizes_(std::move(sizes)),
      bytes_(own_memory(messages_, sizes_)),
      is_in_place_(bytes_.defined()) {
  if (!is_in_place_) {
    bytes_ = at::empty({std::reduce(sizes_.begin(), sizes_.end())},
                       at::TensorOptions(device).dtype(at::kByte));
  }
}

void FlatBuffer::pack() const {
  if (!is_in_place_) {
    pack(messages_);
  }
}

void FlatBuffer::pack(const std::vector<Message>& sources) const {
  int64_t offset = 0;
  for (size_t index = 0; index < sources.size(); offset += sizes_[index++]) {
    for_each_piece(sources[index], bytes_, offset, [](const auto& piece, const auto& flat) {
      if (piece.const_data_ptr() != flat.const_data_ptr()) {
        flat.copy_(piece);
      }
    });
    if (const int64_t used = byte_size(sources[index]); used < sizes_[index]) {
      bytes_.slice(0, offset + used, offset + sizes_[index]).zero_();
    }
  }
}

void FlatBuffer::unpack() const {
  int64_t offset = 0;
  for (size_t index = 0; index < messages_.size() && !is_in_place_; offset += sizes_[index++]) {
    for_each_piece(messages_[index], bytes_, offset,
                   [](const auto& piece, const auto& flat) { piece.copy_(flat); });
  }
}

int64_t padded_size(const Message& message) {
  return (byte_size(message) + 15) / 16 * 16;
}

}  // namespace tessera::detail
