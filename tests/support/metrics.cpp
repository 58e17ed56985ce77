#include "support/metrics.h"

#include <fstream>

namespace tessera::testing {

Metrics Metrics::read(const std::filesystem::path& path) {
  Metrics lines;
  std::ifstream file(path);
  // A line without its end is still being written.
  for (std::string line; std::getline(file, line) && !file.eof();) {
    lines.push_back(nlohmann::json::parse(line));
  }
  return lines;
}

std::vector<double> Metrics::column(const char* key) const {
  std::vector<double> values;
  for (const auto& line : *this) {
    if (line.contains(key)) {
      values.push_back(line[key]);
    }
  }
  return values;
}

}  // namespace tessera::testing
