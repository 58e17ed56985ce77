#pragma once

#include <nlohmann/json.hpp>

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// Refuses nesting deeper than 64 and repeated keys. Errors start with `source`.
nlohmann::json parse_json(std::string_view text, std::string_view source);
/// A JSON object from a file of at most 100 MB.
nlohmann::json read_json(const Path& path);

}  // namespace tessera::detail
