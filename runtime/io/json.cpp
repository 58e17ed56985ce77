#include <set>

#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

constexpr int kDeepestJson = 64;
constexpr size_t kLargestJson = 100'000'000;

/// Checks the limits in a pass of its own, since the library's checking parser is quadratic.
class JsonLimits final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit JsonLimits(std::string_view source) : source_(source) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_array(size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }

  bool start_object(size_t /*size*/) override {
    keys_.emplace_back();
    TESSERA_CHECK(keys_.size() <= kDeepestJson, "{}: the JSON is nested deeper than {} levels.",
                  source_, kDeepestJson);
    return true;
  }

  bool end_object() override {
    keys_.pop_back();
    return true;
  }

  bool key(string_t& name) override {
    TESSERA_CHECK(keys_.back().insert(name).second, "{}: \"{}\" appears twice.", source_, name);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view reason = error.what();
    fail("{}: not valid JSON: {}", source_, reason.substr(reason.find("] ") + 2, 300));
  }

 private:
  std::string_view source_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

nlohmann::json parse_json(std::string_view text, std::string_view source) {
  JsonLimits limits(source);
  nlohmann::json::sax_parse(text, &limits);
  return nlohmann::json::parse(text);
}

nlohmann::json read_json(const Path& path) {
  const MappedFile file(path);
  TESSERA_CHECK(file.bytes().size() <= kLargestJson, "{}: a JSON file may have {} bytes at most.",
                path.string(), kLargestJson);
  auto value = parse_json(utf8_text(file, path), path.string());
  TESSERA_CHECK(value.is_object(), "{}: expected a JSON object.", path.string());
  return value;
}

}  // namespace tessera::detail
