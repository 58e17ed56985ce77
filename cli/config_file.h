#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace tessera::cli {

struct ConfigEntry {
  /// With the names of its tables, as in "mesh.tp".
  std::string key;
  /// As in "--tp".
  std::string flag;
  nlohmann::json value;
};

/// The values of a TOML file, whatever tables they are in. Errors start with its path.
std::vector<ConfigEntry> read_config_file(const std::filesystem::path& path);

}  // namespace tessera::cli
