#include <tessera/models/exported/formula.h>
#include <tessera/models/exported/schema.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail::pt2 {
namespace {

using Form = StepArgument::Form;
using TypeKind = c10::TypeKind;

constexpr size_t kMostDims = 32;
constexpr int64_t kStridedLayout = 7;

double real_in(const Json& value) {
  if (value.is_string()) {
    const std::map<std::string, double> special{
        {"Infinity", INFINITY}, {"-Infinity", -INFINITY}, {"NaN", NAN}};
    const auto found = special.find(value.get<std::string>());
    TESSERA_CHECK(found != special.end(), "{:.60} is no number.", value.dump());
    return found->second;
  }
  return value.get<double>();
}

at::MemoryFormat memory_format_in(const Json& code) {
  constexpr std::array kFormats{at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast,
                                at::MemoryFormat::ChannelsLast3d, at::MemoryFormat::Preserve};
  const int64_t number = integer_in(code);
  TESSERA_CHECK(number >= 1 && number <= std::ssize(kFormats), "the memory format {} is unknown.",
                number);
  return kFormats[number - 1];
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  return type->kind() == TypeKind::OptionalType ? type->containedType(0) : type;
}

/// Nothing if a constant of this kind is not of the type.
std::optional<c10::IValue> constant_in(const std::string& kind, const Json& value, TypeKind type) {
  const bool takes_any = type == TypeKind::NumberType || type == TypeKind::TensorType;
  const bool takes_whole = takes_any || type == TypeKind::IntType || type == TypeKind::SymIntType ||
                           type == TypeKind::FloatType || type == TypeKind::BoolType;
  if (kind == "as_int" && takes_whole) {
    return integer_in(value);
  }
  if (kind == "as_bool" && takes_whole) {
    return value.get<bool>();
  }
  if (kind == "as_float" && (takes_any || type == TypeKind::FloatType)) {
    return real_in(value);
  }
  if (kind == "as_complex" && takes_any) {
    return c10::complex<double>(real_in(value.at("real")), real_in(value.at("imag")));
  }
  if (kind == "as_string" && type == TypeKind::StringType) {
    return value.get<std::string>();
  }
  if (kind == "as_scalar_type" && type == TypeKind::ScalarTypeType) {
    return dtype_in(value);
  }
  if (kind == "as_memory_format" && type == TypeKind::MemoryFormatType) {
    return memory_format_in(value);
  }
  if (kind == "as_layout" && type == TypeKind::LayoutType && integer_in(value) == kStridedLayout) {
    return at::kStrided;
  }
  return std::nullopt;
}

/// The items of a list, each as an argument of its own. Nothing if it is no list.
std::optional<Json::array_t> items_in(const Json& given) {
  static const std::map<std::string, std::string> kItemKinds{
      {"as_tensors", "as_tensor"},
      {"as_ints", "as_int"},
      {"as_floats", "as_float"},
      {"as_bools", "as_bool"},
      {"as_strings", "as_string"},
      {"as_sym_ints", "as_sym_int"},
      {"as_sym_floats", "as_sym_float"},
      {"as_sym_bools", "as_sym_bool"},
      {"as_optional_tensors", "as_optional_tensor"}};
  const auto [kind, value] = alternative_in(given);
  if (!kItemKinds.contains(kind)) {
    return std::nullopt;
  }
  Json::array_t items;
  for (const auto& item : list_in(value)) {
    items.emplace_back(Json::object())[kItemKinds.at(kind)] = item;
  }
  return items;
}

}  // namespace

std::pair<std::string, const Json&> alternative_in(const Json& choice) {
  TESSERA_CHECK(choice.is_object() && choice.size() == 1, "{:.80} should have one key.",
                choice.dump());
  return {choice.begin().key(), choice.begin().value()};
}

int64_t integer_in(const Json& value) {
  TESSERA_CHECK(value.is_number_integer() &&
                    (!value.is_number_unsigned() || value.get<uint64_t>() <= INT64_MAX),
                "{:.60} should be a whole number of 64 bits.", value.dump());
  return value.get<int64_t>();
}

const Json::array_t& list_in(const Json& value) {
  TESSERA_CHECK(value.is_array(), "{:.60} should be a list.", value.dump());
  return value.get_ref<const Json::array_t&>();
}

at::ScalarType dtype_in(const Json& code) {
  constexpr std::array kDtypes{at::kByte,        at::kChar,         at::kShort,         at::kInt,
                               at::kLong,        at::kHalf,         at::kFloat,         at::kDouble,
                               at::kComplexHalf, at::kComplexFloat, at::kComplexDouble, at::kBool,
                               at::kBFloat16};
  const int64_t number = integer_in(code);
  TESSERA_CHECK(number >= 1 && number <= std::ssize(kDtypes),
                "the dtype number {} is not supported.", number);
  return kDtypes[number - 1];
}

std::vector<Extent> extents_in(const Json& metadata) {
  TESSERA_CHECK(integer_in(metadata.at("layout")) == kStridedLayout,
                "only dense tensors are supported.");
  const auto& sizes = list_in(metadata.at("sizes"));
  TESSERA_CHECK(sizes.size() <= kMostDims, "its shape has {} dims, over the limit of {}.",
                sizes.size(), kMostDims);
  std::vector<Extent> extents;
  for (const auto& size : sizes) {
    if (const auto [kind, value] = alternative_in(size); kind == "as_int") {
      extents.push_back({"", integer_in(value)});
    } else {
      const bool has_hint = value.contains("hint") && !value.at("hint").is_null();
      extents.push_back({value.at("expr_str").get<std::string>(),
                         has_hint ? integer_in(value.at("hint").at("as_int")) : 2});
    }
    TESSERA_CHECK(extents.back().example >= 0, "its shape has a size of {}.",
                  extents.back().example);
  }
  return extents;
}

std::optional<std::string> name_in(const Json& argument) {
  const auto [kind, value] = alternative_in(argument);
  if (kind == "as_tensor") {
    return value.at("name").get<std::string>();
  }
  if (kind == "as_name") {
    return value.get<std::string>();
  }
  const bool wraps =
      kind == "as_optional_tensor" || (kind.starts_with("as_sym_") && value.is_object());
  return wraps ? name_in(value) : std::nullopt;
}

Slot slot_named(const SlotNames& names, const std::string& name) {
  const auto found = names.find(name);
  TESSERA_CHECK(found != names.end(), "the value \"{:.200}\" is used before it is made.", name);
  return found->second;
}

StepArgument read_value(const Json& given, const c10::TypePtr& type, const SlotNames& names,
                        const std::vector<SlotInfo>& slots) {
  const auto wanted = without_optional(type);
  const auto kind_wanted = wanted->kind();
  const auto [kind, value] = alternative_in(given);
  if (const auto name = name_in(given)) {
    const Slot slot = slot_named(names, *name);
    const bool takes_number =
        kind_wanted == TypeKind::NumberType || kind_wanted == TypeKind::IntType ||
        kind_wanted == TypeKind::SymIntType || kind_wanted == TypeKind::FloatType ||
        kind_wanted == TypeKind::BoolType;
    if (kind_wanted == TypeKind::TensorType || (takes_number && !slots[slot].is_tensor)) {
      return {.form = Form::InSlot, .slot = slot, .type = wanted};
    }
  } else if (kind == "as_optional_tensor" || (kind.starts_with("as_sym_") && value.is_object())) {
    return read_value(value, type, names, slots);
  } else if (kind == "as_none" && type->kind() == TypeKind::OptionalType) {
    return {};
  } else if (kind == "as_device" && kind_wanted == TypeKind::DeviceObjType) {
    return {.form = Form::OwnDevice};
  } else if (auto constant = constant_in(kind, value, kind_wanted)) {
    return {.constant = std::move(*constant), .type = wanted};
  }
  fail("{:.80} is not a supported {}.", given.dump(), type->str());
}

StepArgument read_argument(const Json& given, const c10::Argument& parameter,
                           const SlotNames& names, const std::vector<SlotInfo>& slots) {
  const auto wanted = without_optional(parameter.real_type());
  if (wanted->kind() != TypeKind::ListType || alternative_in(given).first == "as_none") {
    return read_value(given, parameter.real_type(), names, slots);
  }
  // One number may stand for all of a list of fixed length, as in `stride=2`.
  const auto items = items_in(given).value_or(Json::array_t(parameter.N().value_or(1), given));
  StepArgument list{.form = Form::List,
                    .type = without_optional(parameter.type())->containedType(0)};
  for (const auto& item : items) {
    list.items.push_back(read_value(item, wanted->containedType(0), names, slots));
  }
  return list;
}

}  // namespace tessera::detail::pt2
