#include <ATen/ATen.h>

#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/pieces.h>

namespace tessera::detail {
namespace {

/// Undefined unless the positions are evenly spaced.
at::Tensor strided_piece(const at::Tensor& tensor, const Region& positions) {
  if (!is_evenly_spaced(positions)) {
    return {};
  }
  at::DimVector sizes;
  at::DimVector strides;
  int64_t offset = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const auto& set = positions[dim];
    if (set.empty()) {
      return tensor.new_empty({0});
    }
    if (set.size() > 1) {
      sizes.push_back(std::ssize(set));
      strides.push_back((set[1].begin - set[0].begin) * tensor.stride(dim));
    }
    sizes.push_back(set[0].length());
    strides.push_back(tensor.stride(dim));
    offset += set[0].begin * tensor.stride(dim);
  }
  return tensor.as_strided(sizes, strides, offset);
}

c10::List<std::optional<at::Tensor>> index_grid(const Region& positions, at::Device device) {
  c10::List<std::optional<at::Tensor>> grid;
  for (size_t dim = 0; dim < positions.size(); ++dim) {
    Sizes shape(positions.size(), 1);
    shape[dim] = count(positions[dim]);
    grid.push_back(send_to(device, at::tensor(indices(positions[dim]), at::kLong).view(shape)));
  }
  return grid;
}

}  // namespace

bool is_evenly_spaced(const Region& positions) {
  const auto is_even = [](const Intervals& set) {
    for (size_t next = 1; next < set.size(); ++next) {
      if (set[next].length() != set[0].length() ||
          set[next].begin - set[next - 1].begin != set[1].begin - set[0].begin) {
        return false;
      }
    }
    return true;
  };
  return std::ranges::all_of(positions, is_even) ||
         std::ranges::any_of(positions, &Intervals::empty);
}

at::Tensor piece_of(const at::Tensor& tensor, const Region& positions) {
  auto view = strided_piece(tensor, positions);
  return view.defined() ? view : tensor.index(index_grid(positions, tensor.device()));
}

at::Tensor PieceWriter::target(const at::Tensor& tensor, const Region& positions) {
  if (auto view = strided_piece(tensor, positions); view.defined()) {
    return view;
  }
  buffered_.push_back({tensor, positions, tensor.new_empty(sizes_of(positions))});
  return buffered_.back().buffer;
}

void PieceWriter::finish() {
  for (const auto& [tensor, positions, buffer] : buffered_) {
    tensor.index_put_(index_grid(positions, tensor.device()), buffer);
  }
  buffered_.clear();
}

}  // namespace tessera::detail
