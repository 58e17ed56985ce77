#pragma once

#include <nlohmann/json.hpp>

#include <tessera/models/exported/program.h>

// The small parts of an export's JSON, whose schema is torch/_export/serde/schema.py in PyTorch.
namespace tessera::detail::pt2 {

using Json = nlohmann::json;
/// The slots of the values that a graph has named so far.
using SlotNames = std::map<std::string, Slot>;

/// The one key of an object that holds one of several kinds of value, and that value.
std::pair<std::string, const Json&> alternative_in(const Json& choice);
int64_t integer_in(const Json& value);
const Json::array_t& list_in(const Json& value);
at::ScalarType dtype_in(const Json& code);
/// The sizes of a tensor's metadata.
std::vector<Extent> extents_in(const Json& metadata);

/// The name of the value that an argument or a result is, if it is one tensor or one number.
std::optional<std::string> name_in(const Json& argument);
Slot slot_named(const SlotNames& names, const std::string& name);

/// An argument for a parameter of an op's schema. Throws if it has another type.
StepArgument read_argument(const Json& given, const c10::Argument& parameter,
                           const SlotNames& names, const std::vector<SlotInfo>& slots);
/// The same where any one value of the type will do.
StepArgument read_value(const Json& given, const c10::TypePtr& type, const SlotNames& names,
                        const std::vector<SlotInfo>& slots);

}  // namespace tessera::detail::pt2
