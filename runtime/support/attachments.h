#pragma once

#include <memory>
#include <typeinfo>
#include <vector>

namespace tessera::detail {

/// At most one value of each type. It lets a layer keep data on an object of a layer below, which
/// need not know that type.
class Attachments {
 public:
  /// Null if there is none.
  template <typename Value>
  Value* find() const {
    for (const auto& [type, value] : values_) {
      if (*type == typeid(Value)) {
        return static_cast<Value*>(value.get());
      }
    }
    return nullptr;
  }

  /// Adds a default value if there is none.
  template <typename Value>
  Value& get() {
    if (auto* found = find<Value>()) {
      return *found;
    }
    const auto value = std::make_shared<Value>();
    values_.emplace_back(&typeid(Value), value);
    return *value;
  }

  void clear() { values_.clear(); }

 private:
  std::vector<std::pair<const std::type_info*, std::shared_ptr<void>>> values_;
};

}  // namespace tessera::detail
