#pragma once

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// Writes scalars to a new event file in a folder, flushed as they come.
class TensorBoardWriter {
 public:
  static constexpr const char* kName = "TensorBoard";

  /// Readers drop what earlier files of the folder have from `first_step` on.
  TensorBoardWriter(const Path& folder, int64_t first_step);
  void add_scalar(std::string_view tag, double value, int64_t step);

 private:
  void write_event(const std::string& fields);

  OutputFile file_;
};

}  // namespace tessera::detail
