#pragma once

#include <memory>
#include <string>

#include <ATen/core/Tensor.h>

#include <tessera/runtime/support/region.h>

namespace caffe2::serialize {
class PyTorchStreamReader;
}

// The container of a .pt2 file, which is a zip archive.
namespace tessera::detail::pt2 {

/// Record names leave out the archive's one top folder.
class Archive {
 public:
  /// `file` must outlive the archive, and what `bytes_of` returns.
  explicit Archive(std::string_view file);
  ~Archive();

  bool has(const std::string& record) const;
  /// A copy of a record of at most 100 MB, which may be compressed.
  std::string text_of(const std::string& record) const;
  /// A record where it lies in the file. It must not be compressed.
  std::string_view bytes_of(const std::string& record) const;

 private:
  std::string_view file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
};

/// A tensor in the file. Unlike one of a safetensors file, it may have any strides.
struct ArchivedTensor {
  /// A copy of the elements in `region`. No others are read.
  at::Tensor read(const Region& region) const;
  int64_t nbytes() const { return product(sizes) * static_cast<int64_t>(c10::elementSize(dtype)); }

  at::ScalarType dtype = at::kFloat;
  Sizes sizes;
  Sizes strides;
  /// From its first element to its last.
  std::string_view bytes;
};

}  // namespace tessera::detail::pt2
