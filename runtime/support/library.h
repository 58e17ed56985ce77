#pragma once

#include <deque>
#include <mutex>

#include <torch/library.h>

namespace tessera::detail {

/// A library that is never destroyed, so that its kernels outlive every tensor.
inline torch::Library& lasting_library(torch::Library::Kind kind, const char* name_space,
                                       std::optional<c10::DispatchKey> key = std::nullopt) {
  static std::mutex mutex;
  static auto* const libraries = new std::deque<torch::Library>;
  const std::scoped_lock lock(mutex);
  return libraries->emplace_back(kind, name_space, key, __FILE__, __LINE__);
}

}  // namespace tessera::detail
