#pragma once

#include <filesystem>

#include <tessera/runtime/world.h>

namespace tessera {

/// Times the outermost ops and the collectives of this process, for chrome://tracing or Perfetto.
/// On a GPU the times are those of the host's launches.
class Trace {
 public:
  Trace();
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// It starts paused. Only one trace may record at a time.
  void record(bool enabled);
  /// Rank 0 writes the events of all ranks to one file. Every rank must call it.
  void write(const World& world, const std::filesystem::path& path);

 private:
  uint64_t callback_;
};

}  // namespace tessera
