#pragma once

#include <functional>
#include <variant>

#include <tessera/models/config.h>

namespace tessera::models {

/// Reads or writes an object of a config.json, so that one list of a family's keys serves both.
class ConfigKeys {
 public:
  virtual ~ConfigKeys() = default;

  /// A key that is absent or null leaves `value` as it is. One of another type is an error.
  template <typename Value>
  void operator()(const char* key, Value& value) {
    visit(key, &value);
  }
  template <typename Value>
  void operator()(const char* key, std::optional<Value>& value) {
    if (is_reading() ? has(key) : value.has_value()) {
      visit(key, value ? &*value : &value.emplace());
    }
  }
  /// The same for a key whose null means "none", while its absence means the default.
  template <typename Value>
  void nullable(const char* key, std::optional<Value>& value) {
    if (visit_null(key, !value)) {
      value.reset();
    } else {
      (*this)(key, value);
    }
  }
  /// For a key that would change the result in a way that is not implemented: reading refuses any
  /// value but this one.
  template <typename Value>
  void refuse_unless(const char* key, const Value& supported) {
    if (Value given = supported; is_reading()) {
      visit(key, &given);
      if (given != supported) {
        refuse(key);
      }
    }
  }
  /// Writing replaces the whole of the inner object. Reading skips one that is absent.
  virtual void nested(const char* key, const std::function<void(ConfigKeys&)>& keys) = 0;

  virtual bool is_reading() const = 0;
  /// Whether the key is there, and is neither null nor an empty object.
  virtual bool has(const char* key) const = 0;
  /// Keeps a key of the original file out of the one that is written.
  virtual void erase(const char* key) = 0;

 protected:
  using Field = std::variant<bool*, int64_t*, double*, std::string*, std::vector<int64_t>*,
                             std::vector<double>*, std::vector<std::string>*>;

  virtual void visit(const char* key, Field field) = 0;
  /// Returns whether the key is null. When writing, the key is null if `is_none` is set.
  virtual bool visit_null(const char* key, bool is_none) = 0;
  [[noreturn]] virtual void refuse(const char* key) const = 0;
};

/// The keys that all decoders share: sizes, the norms' epsilon, tying, dropout and the like.
void shape_keys(LlamaConfig& config, ConfigKeys& keys);
/// The keys of one set of RoPE's parameters.
void rope_parameter_keys(RopeConfig& rope, ConfigKeys& keys);
/// RoPE as `transformers` 4 and 5 spell it at the top of a config.
void rope_keys(LlamaConfig& config, ConfigKeys& keys);

/// "hidden_act" and `rope_keys`, for a family that rotates all of each head.
void llama_like_keys(LlamaConfig& config, ConfigKeys& keys);

/// The keys of a RoutingConfig. The number of experts has two spellings.
void routing_keys(RoutingConfig& routing, ConfigKeys& keys);

/// Each throws an error that names the key, unless its value can work.
void check_size(const char* key, int64_t value, int64_t most = int64_t{1} << 28, int64_t least = 1);
void check_fraction(const char* key, double value);
void check_positive(const char* key, double value);
void check_multiple(const char* key, int64_t value, const char* other, int64_t divisor);
void check_rope(const RopeConfig& rope, int64_t head_size);
void refuse_partial_rotation(const RopeConfig& rope);
void check_shape(const LlamaConfig& config);

inline constexpr int64_t kMostLayers = 10'000;

}  // namespace tessera::models
