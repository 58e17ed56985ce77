#pragma once

#include <filesystem>

#include <nlohmann/json.hpp>

namespace tessera::testing {

/// The lines of a metrics file.
struct Metrics : std::vector<nlohmann::json> {
  /// No lines, if there is no file.
  static Metrics read(const std::filesystem::path& path);

  std::vector<double> column(const char* key) const;
};

}  // namespace tessera::testing
