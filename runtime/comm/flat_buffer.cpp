#include <numeric>
#include <ranges>

#include <ATen/ATen.h>
#include <c10/util/strides.h>

#include <tessera/runtime/comm/flat_buffer.h>
#include <tessera/runtime/support/batched_copy.h>

namespace tessera::detail {
namespace {

/// A view of the messages' memory as bytes, if each has exactly its size in `sizes` and they follow
/// each other in one storage. Otherwise undefined.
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

/// One view that stacks tensor `index` of every message, if those are equally shaped and evenly
/// spaced in one storage. Otherwise undefined.
at::Tensor stacked(const std::vector<Message>& messages, size_t index) {
  const auto& first = messages[0][index];
  const int64_t step = messages[1][index].storage_offset() - first.storage_offset();
  for (int64_t member = 1; member < std::ssize(messages); ++member) {
    const auto& piece = messages[member][index];
    if (step <= 0 || !piece.is_alias_of(first) || piece.sizes() != first.sizes() ||
        piece.strides() != first.strides() ||
        piece.storage_offset() != first.storage_offset() + member * step) {
      return {};
    }
  }
  auto sizes = first.sizes().vec();
  auto strides = first.strides().vec();
  sizes.insert(sizes.begin(), std::ssize(messages));
  strides.insert(strides.begin(), step);
  return first.as_strided(sizes, strides);
}

bool are_alike(const std::vector<Message>& messages, const std::vector<int64_t>& sizes) {
  const auto is_like_first = [&](const Message& message) {
    return message.size() == messages[0].size();
  };
  return std::ranges::all_of(messages, is_like_first) &&
         std::ranges::count(sizes, sizes[0]) == std::ssize(sizes);
}

/// Where each tensor is cut into equal, adjacent parts, one for each message, as FSDP's are, the
/// buffer is those tensors side by side. Returns the bytes of each, with a row for each message, or
/// none if the messages are not like that.
Tensors as_columns(const std::vector<Message>& messages, const std::vector<int64_t>& sizes,
                   const at::Tensor& bytes) {
  if (messages[0].size() < 2 || !are_alike(messages, sizes)) {
    return {};
  }
  Tensors columns;
  for (size_t index = 0; index < messages[0].size(); ++index) {
    if (std::ranges::all_of(messages, [&](const auto& one) { return one[index].numel() == 0; })) {
      continue;
    }
    const auto all = messages.size() > 1 ? stacked(messages, index) : messages[0][index];
    if (!all.defined() || !all.is_contiguous() || all.is_alias_of(bytes)) {
      return {};
    }
    columns.push_back(
        all.as_strided({all.numel()}, {1}).view(at::kByte).view({std::ssize(messages), -1}));
  }
  return columns;
}

/// Calls `visit` with each piece and the part of `bytes` that stands for it. Pieces are stacked
/// if any has gaps, since a GPU would then launch a kernel for each tensor and each rank.
template <typename Visit>
void for_each_piece(const std::vector<Message>& messages, const std::vector<int64_t>& sizes,
                    const at::Tensor& bytes, Visit visit) {
  const auto visit_at = [&](const at::Tensor& piece, int64_t offset, at::IntArrayRef strides) {
    if (piece.numel() > 0) {
      visit(piece, at::from_blob(bytes.data_ptr<uint8_t>() + offset, piece.sizes(), strides,
                                 bytes.options().dtype(piece.dtype())));
    }
  };
  std::vector<int64_t> offsets(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), int64_t{0});
  size_t index = 0;
  const auto has_gaps = [](const Message& message) {
    return !std::ranges::all_of(message, [](const auto& piece) { return piece.is_contiguous(); });
  };
  if (messages.size() > 1 && are_alike(messages, sizes) &&
      std::ranges::any_of(messages, has_gaps)) {
    for (at::Tensor all; index < messages[0].size() && (all = stacked(messages, index)).defined();
         ++index) {
      auto strides = c10::contiguous_strides(all.sizes());
      strides[0] = sizes[0] / all.element_size();
      visit_at(all, offsets[0], strides);
      for (auto& offset : offsets) {
        offset += all.numel() / all.size(0) * all.element_size();
      }
    }
  }
  for (size_t member = 0; member < messages.size(); ++member) {
    for (const auto& piece : messages[member] | std::views::drop(index)) {
      visit_at(piece, offsets[member], c10::contiguous_strides(piece.sizes()));
      offsets[member] += piece.numel() * piece.element_size();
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
  const int64_t rows = std::ssize(sources);
  if (auto columns = as_columns(sources, sizes_, bytes_); !columns.empty()) {
    if (const int64_t spare = sizes_[0] - byte_size(sources[0]); spare > 0) {
      columns.push_back(bytes_.new_zeros({rows, spare}));
    }
    auto table = bytes_.view({rows, -1});
    at::_chunk_cat_out(table, columns, 0, rows);
    return;
  }
  BatchedCopy copies;
  for_each_piece(sources, sizes_, bytes_, [&](const auto& piece, const auto& flat) {
    if (piece.const_data_ptr() != flat.const_data_ptr()) {
      copies.add(flat, piece);
    }
  });
  copies.finish();
  Tensors spare;
  int64_t offset = 0;
  for (size_t index = 0; index < sources.size(); offset += sizes_[index++]) {
    if (const int64_t used = byte_size(sources[index]); used < sizes_[index]) {
      spare.push_back(bytes_.slice(0, offset + used, offset + sizes_[index]));
    }
  }
  if (!spare.empty()) {
    at::_foreach_zero_(spare);
  }
}

void FlatBuffer::unpack() const {
  if (is_in_place_) {
    return;
  }
  const int64_t rows = std::ssize(messages_);
  if (auto columns = as_columns(messages_, sizes_, bytes_); !columns.empty()) {
    if (const int64_t spare = sizes_[0] - byte_size(messages_[0]); spare > 0) {
      columns.push_back(bytes_.new_empty({rows, spare}));
    }
    std::vector<int64_t> widths;
    for (const auto& column : columns) {
      widths.push_back(column.size(1));
    }
    at::split_with_sizes_copy_out(columns, bytes_.view({rows, -1}), widths, 1);
    return;
  }
  BatchedCopy copies;
  for_each_piece(messages_, sizes_, bytes_,
                 [&](const auto& piece, const auto& flat) { copies.add(piece, flat); });
  copies.finish();
}

int64_t padded_size(const Message& message) {
  return (byte_size(message) + 15) / 16 * 16;
}

}  // namespace tessera::detail
