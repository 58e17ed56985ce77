#pragma once

#include <tessera/runtime/io/file.h>
#include <tessera/training/data/checksum.h>

// Checkpoints store these values, so none may change from release to release.
namespace tessera::detail {

/// A checksum of the sizes and contents of these files, in order. It reads 4 MiB of each at most,
/// evenly spread.
std::string fingerprint_of_data(const std::vector<Path>& files);
/// A checksum of the name, dtype, shape and up to 32 KiB of each tensor in these safetensors files,
/// however the tensors are divided among them.
std::string fingerprint_of_weights(const std::vector<Path>& files);

}  // namespace tessera::detail
