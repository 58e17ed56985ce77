#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/gradients/shared_memory.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

/// From the first byte of a tensor to its last.
struct Extent {
  uintptr_t begin;
  uintptr_t end;
  const NamedParameter* owner;
  /// Whether it is a parameter that every rank sees whole, with no gaps.
  bool is_simple;
  /// The tensor itself if it is not dense, so that it may skip bytes of the range. Else undefined.
  at::Tensor spaced;
};

void add_extents(std::vector<Extent>& extents, const std::vector<NamedParameter>& tensors,
                 bool are_parameters) {
  for (const auto& named : tensors) {
    auto* state = state_of(named.tensor);
    if (state != nullptr) {
      // Use the state's address as an extent too, which finds sharing even where the shard is empty
      // or has no memory yet.
      const auto address = reinterpret_cast<uintptr_t>(state);
      extents.push_back({address, address + 1, &named, are_parameters});
    }
    const auto& values = state != nullptr ? state->local : named.tensor;
    const bool is_deferred = state != nullptr && state->owner().initializer;
    if (!is_deferred && values.numel() > 0 && values.has_storage() && !values.is_meta()) {
      const auto begin = reinterpret_cast<uintptr_t>(values.const_data_ptr());
      const size_t bytes =
          at::detail::computeStorageNbytes(values.sizes(), values.strides(), values.itemsize());
      const bool is_dense = values.is_non_overlapping_and_dense();
      extents.push_back({begin, begin + bytes, &named,
                         are_parameters && is_dense && state == nullptr,
                         is_dense ? at::Tensor() : values});
    }
  }
}

/// For extents that overlap, `first` being the one that begins first.
bool share_a_byte(const Extent& first, const Extent& second) {
  if (!first.spaced.defined() && !second.spaced.defined()) {
    return true;
  }
  const auto offset = [&](uintptr_t address) {
    return static_cast<int64_t>(address - first.begin);
  };
  const auto marks = at::zeros({offset(std::max(first.end, second.end))}, at::kBool);
  const auto marks_of = [&](const Extent& extent) {
    if (!extent.spaced.defined()) {
      return marks.slice(0, offset(extent.begin), offset(extent.end));
    }
    auto sizes = extent.spaced.sizes().vec();
    auto strides = extent.spaced.strides().vec();
    for (auto& stride : strides) {
      stride *= extent.spaced.element_size();
    }
    sizes.push_back(extent.spaced.element_size());
    strides.push_back(1);
    return marks.as_strided(sizes, strides, offset(extent.begin));
  };
  marks_of(first).fill_(true);
  return marks_of(second).any().item<bool>();
}

}  // namespace

void refuse_shared_memory(const std::vector<NamedParameter>& parameters,
                          const std::vector<NamedParameter>& buffers, std::string_view operation) {
  std::vector<Extent> extents;
  add_extents(extents, parameters, /*are_parameters=*/true);
  add_extents(extents, buffers, /*are_parameters=*/false);
  std::ranges::stable_sort(extents, {}, &Extent::begin);
  for (auto left = extents.begin(); left != extents.end(); ++left) {
    for (auto right = left + 1; right != extents.end() && right->begin < left->end; ++right) {
      const auto& first = *left->owner;
      const auto& second = *right->owner;
      const bool is_trained = first.tensor.requires_grad() || second.tensor.requires_grad();
      if (!is_trained || first.tensor.is_same(second.tensor) || !share_a_byte(*left, *right)) {
        continue;
      }
      const auto problem = fmt::format(
          "{}: {} and {} share memory, which would not last. To tie them, "
          "register one tensor under both names, as nn::tied_linear does.",
          operation, first.name, second.name);
      TESSERA_CHECK(!left->is_simple || !right->is_simple, "{}", problem);
      for (const auto& tensor : {first.tensor, second.tensor}) {
        if (tensor.requires_grad()) {
          tensor.register_hook([problem](const at::Tensor& /*gradient*/) { fail("{}", problem); });
        }
      }
    }
  }
}

}  // namespace tessera::detail
