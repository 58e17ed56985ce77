#include <deque>

#include <c10/util/Synchronized.h>
#include <c10/util/Type.h>

#include <tessera/models/family.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

using detail::KnownFamily;

namespace {

/// A deque, since each ModelConfig points at its family.
using Families = std::deque<KnownFamily>;

c10::Synchronized<Families>& registry() {
  static auto* const families = [] {
    const auto own = detail::built_in_families();
    return new c10::Synchronized(Families(own.begin(), own.end()));
  }();
  return *families;
}

const KnownFamily* find_by_name(const Families& families, std::string_view model_type) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const auto& family : families) {
    for (const auto& known : family.model_types) {
      if (std::ranges::equal(known, model_type, {}, lower, lower)) {
        return &family;
      }
    }
  }
  return nullptr;
}

const KnownFamily* find_by_config(const Families& families, const std::any& config) {
  const auto found = std::ranges::find_if(
      families, [&](const KnownFamily& family) { return family.defaults.type() == config.type(); });
  return found != families.end() ? &*found : nullptr;
}

}  // namespace

void KnownFamily::add(KnownFamily family) {
  TESSERA_CHECK(!family.model_types.empty(), "register_family: the family has no model_type.");
  registry().withLock([&](Families& families) {
    for (const auto& type : family.model_types) {
      TESSERA_CHECK(find_by_name(families, type) == nullptr,
                    "register_family: the model_type \"{}\" has a family already.", type);
    }
    TESSERA_CHECK(find_by_config(families, family.defaults) == nullptr,
                  "register_family: another family has the config type {}. Derive one of its own.",
                  c10::demangle(family.defaults.type().name()));
    families.push_back(std::move(family));
  });
}

const KnownFamily& KnownFamily::named(const std::string& model_type) {
  return *registry().withLock([&](const Families& families) {
    std::vector<std::string> names;
    for (const auto& family : families) {
      names.push_back(family.model_types[0]);
    }
    const auto* found = find_by_name(families, model_type);
    TESSERA_CHECK(found != nullptr, "model_type \"{}\" is not one of {}.", model_type,
                  fmt::join(names, ", "));
    return found;
  });
}

models::ModelConfig::ModelConfig(std::any values, Erased /*unused*/)
    : values_(std::move(values)), family_(registry().withLock([&](const Families& families) {
        return find_by_config(families, values_);
      })) {
  TESSERA_CHECK(family_ != nullptr,
                "no family has the config type {}. Call models::register_family first.",
                c10::demangle(values_.type().name()));
  outline_ = family_->outline(values_);
}

std::string models::block_name(const ModelConfig& config, int64_t index) {
  return fmt::format("{}.{}", config.outline().blocks_name, index);
}

int64_t models::block_count(const ModelConfig& config) {
  return config.outline().blocks;
}

}  // namespace tessera
