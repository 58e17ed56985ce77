#include "config_file.h"

// toml++ 3.3 asserts things that a malformed file can make false, just before it checks them. Under
// NDEBUG it would tell the compiler to assume them.
#pragma push_macro("NDEBUG")
#undef NDEBUG
#define TOML_ASSERT(condition) static_cast<void>(0)
#include <toml++/toml.h>
#pragma pop_macro("NDEBUG")

#include <tessera/runtime/io/file.h>
#include <tessera/runtime/support/error.h>

namespace tessera::cli {
namespace {

constexpr size_t kLargestConfig = 1 << 20;
constexpr int kDeepestConfig = 16;
/// toml++ limits the nesting of brackets, but not that of dotted keys, and recurses through both.
constexpr int64_t kMostDots = 8192;

void check_depth(int depth) {
  TESSERA_CHECK(depth <= kDeepestConfig, "it is nested deeper than {} levels.", kDeepestConfig);
}

nlohmann::json as_json(const toml::node& node, const std::string& key, int depth) {
  check_depth(depth);
  if (const auto* array = node.as_array()) {
    auto values = nlohmann::json::array();
    for (const auto& element : *array) {
      values.push_back(as_json(element, key, depth + 1));
    }
    return values;
  }
  return node.visit([&]<typename Node>(const Node& value) -> nlohmann::json {
    if constexpr (toml::is_string<Node> || toml::is_number<Node> || toml::is_boolean<Node>) {
      return value.get();
    } else {
      detail::fail("\"{}\" holds a date, a time or a table, which no flag takes.", key);
    }
  });
}

void collect(const toml::table& table, const std::string& prefix, int depth,
             std::vector<ConfigEntry>& entries) {
  check_depth(depth);
  for (const auto& [name, node] : table) {
    const auto key = prefix + std::string(name.str());
    if (const auto* inner = node.as_table()) {
      collect(*inner, key + ".", depth + 1, entries);
      continue;
    }
    auto flag = "--" + std::string(name.str());
    std::ranges::replace(flag, '_', '-');
    entries.push_back({key, flag, as_json(node, key, depth)});
  }
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::filesystem::path& path) {
  const detail::MappedFile file(path);
  TESSERA_CHECK(file.bytes().size() <= kLargestConfig, "{}: a config may have {} bytes at most.",
                path.string(), kLargestConfig);
  const auto text = detail::utf8_text(file, path);
  TESSERA_CHECK(std::ranges::count(text, '.') <= kMostDots,
                "{}: a config may have {} dots at most, and be nested {} levels deep.",
                path.string(), kMostDots, kDeepestConfig);
  std::vector<ConfigEntry> entries;
  try {
    collect(toml::parse(text), "", /*depth=*/1, entries);
  } catch (const toml::parse_error& error) {
    detail::fail("{}: line {} is not valid TOML. {:.200}", path.string(), error.source().begin.line,
                 error.description());
  } catch (const c10::Error& error) {
    detail::fail("{}: {}", path.string(), detail::message_of(error));
  }
  return entries;
}

}  // namespace tessera::cli
