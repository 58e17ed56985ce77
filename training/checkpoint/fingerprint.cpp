#include <tessera/runtime/io/safetensors.h>
#include <tessera/training/checkpoint/fingerprint.h>

namespace tessera::detail {
namespace {

/// A checksum of the size of `bytes`, which lie in `file`, and of up to `pages` evenly spaced pages
/// of them.
uint64_t sampled_checksum(const MappedFile& file, std::string_view bytes, size_t pages,
                          uint64_t seed) {
  constexpr size_t kPageBytes = 4096;
  uint64_t sum = checksum_of(fmt::to_string(bytes.size()), seed);
  const bool is_whole = bytes.size() <= pages * kPageBytes;
  for (size_t page = 0; page < (is_whole ? 1 : pages); ++page) {
    const auto sample =
        is_whole ? bytes
                 : bytes.substr((bytes.size() - kPageBytes) * page / (pages - 1), kPageBytes);
    sum = checksum_of(sample, sum);
    file.drop_pages(sample);
  }
  return sum;
}

}  // namespace

std::string fingerprint_of_data(const std::vector<Path>& files) {
  uint64_t sum = 0;
  for (const auto& path : files) {
    const MappedFile file(path);
    sum = sampled_checksum(file, file.bytes(), /*pages=*/1024, sum);
  }
  return in_hex(sum);
}

std::string fingerprint_of_weights(const std::vector<Path>& files) {
  uint64_t sum = 0;
  for (const auto& path : files) {
    const SafetensorsFile stored(path);
    for (const auto& [name, tensor] : stored.tensors) {
      const auto header =
          fmt::format("{} {} {}", name, c10::toString(tensor.dtype), fmt::join(tensor.sizes, " "));
      sum += sampled_checksum(stored.file, tensor.bytes, /*pages=*/8, checksum_of(header));
    }
  }
  return in_hex(sum);
}

}  // namespace tessera::detail
