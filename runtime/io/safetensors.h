#pragma once

#include <map>

#include <ATen/core/Tensor.h>

#include <tessera/runtime/io/file.h>
#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// A tensor in a file: little-endian, row-major, and perhaps not aligned.
struct StoredTensor {
  /// A copy of the elements in `region`. No others are read.
  at::Tensor read(const Region& region) const;

  at::ScalarType dtype;
  Sizes sizes;
  std::string_view bytes;
};

/// The tensors in the bytes of a safetensors file, with every bound checked. The header may have
/// 100 MB, and a tensor 32 dims. Errors start with `source`.
std::map<std::string, StoredTensor> parse_safetensors(std::string_view file,
                                                      std::string_view source);

struct SafetensorsFile {
  explicit SafetensorsFile(const Path& path)
      : file(path), tensors(parse_safetensors(file.bytes(), path.string())) {}

  MappedFile file;
  std::map<std::string, StoredTensor> tensors;
};

/// Writes a file one tensor at a time, so that they need not all be in memory.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    at::ScalarType dtype;
    Sizes sizes;
  };

  SafetensorsWriter(const Path& path, const std::vector<Entry>& entries,
                    const std::map<std::string, std::string>& metadata = {});
  /// Takes the tensor of each entry in turn.
  void write(const at::Tensor& tensor);
  void sync() { file_.sync(); }

 private:
  OutputFile file_;
};

}  // namespace tessera::detail
