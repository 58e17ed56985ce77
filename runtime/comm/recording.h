#pragma once

#include <functional>

#include <tessera/runtime/recorder.h>

namespace tessera::detail {

/// The library's side of CollectiveRecorder.
struct Recording {
  /// What this thread is doing, for records and errors. Set them with ScopedValue.
  static inline thread_local std::string_view op;
  static inline thread_local std::string_view module;

  static void add_collective(Collective kind, std::string_view axis, int64_t bytes);
  static void add_fallback();
  static void add_unplanned(const std::function<std::string()>& describe);
};

}  // namespace tessera::detail
