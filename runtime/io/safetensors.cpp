#include <ATen/ATen.h>

#include <tessera/runtime/io/json.h>
#include <tessera/runtime/io/safetensors.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/pieces.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

using Json = nlohmann::json;
using Dtype = std::pair<std::string_view, at::ScalarType>;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kLargestHeader = 100'000'000;
constexpr size_t kMostDims = 32;
constexpr auto kDtypes = std::to_array<Dtype>({{"BOOL", at::kBool},
                                               {"U8", at::kByte},
                                               {"U16", at::kUInt16},
                                               {"U32", at::kUInt32},
                                               {"U64", at::kUInt64},
                                               {"I8", at::kChar},
                                               {"I16", at::kShort},
                                               {"I32", at::kInt},
                                               {"I64", at::kLong},
                                               {"F16", at::kHalf},
                                               {"BF16", at::kBFloat16},
                                               {"F32", at::kFloat},
                                               {"F64", at::kDouble},
                                               {"C64", at::kComplexFloat},
                                               {"F8_E4M3", at::kFloat8_e4m3fn},
                                               {"F8_E5M2", at::kFloat8_e5m2}});

Sizes counts_in(const Json& entry, const char* key, const std::string& where) {
  const auto list = entry.find(key);
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  TESSERA_CHECK(list != entry.end() && list->is_array() && list->size() <= kMostDims &&
                    std::all_of(list->begin(), list->end(), is_count),
                "{}: \"{}\" must be a list of at most {} whole numbers.", where, key, kMostDims);
  return list->get<Sizes>();
}

StoredTensor parse_entry(const Json& entry, std::string_view data, const std::string& where) {
  TESSERA_CHECK(entry.is_object() && entry.contains("dtype") && entry["dtype"].is_string(),
                "{}: it has no \"dtype\".", where);
  const auto name = entry["dtype"].get<std::string>();
  const auto* dtype = std::ranges::find(kDtypes, name, &Dtype::first);
  TESSERA_CHECK(dtype != kDtypes.end(), "{}: the dtype \"{}\" is not supported.", where, name);
  const auto sizes = counts_in(entry, "shape", where);
  const auto offsets = counts_in(entry, "data_offsets", where);
  // Strides must not overflow either, even where a size of 0 makes the tensor empty.
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype->second));
  for (const int64_t size : sizes) {
    TESSERA_CHECK(!__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes),
                  "{}: the shape {} is too large.", where, sizes);
  }
  bytes = std::ranges::count(sizes, 0) > 0 ? 0 : bytes;
  TESSERA_CHECK(offsets.size() == 2 && offsets[1] - offsets[0] == bytes,
                "{}: the shape {} needs {} bytes, but the offsets are {}.", where, sizes, bytes,
                offsets);
  TESSERA_CHECK(offsets[1] <= std::ssize(data),
                "{}: the file is truncated. It lacks at least {} bytes.", where,
                offsets[1] - std::ssize(data));
  return {dtype->second, sizes, data.substr(offsets[0], bytes)};
}

}  // namespace

at::Tensor StoredTensor::read(const Region& region) const {
  auto result = at::empty(sizes_of(region), dtype);
  if (result.numel() > 0) {
    // As bytes, since the elements may not be aligned.
    auto shape = sizes;
    auto positions = region;
    shape.push_back(result.element_size());
    positions.push_back({{0, result.element_size()}});
    const auto piece =
        piece_of(at::from_blob(const_cast<char*>(bytes.data()), shape, at::kByte), positions);
    at::from_blob(result.data_ptr(), piece.sizes(), at::kByte).copy_(piece);
  }
  return result;
}

std::map<std::string, StoredTensor> parse_safetensors(std::string_view file,
                                                      std::string_view source) {
  TESSERA_CHECK(!file.starts_with("version https://git-lfs"),
                "{} is a Git LFS pointer, not the weights. Run `git lfs pull`.", source);
  uint64_t length = 0;
  TESSERA_CHECK(file.size() >= sizeof(length), "{}: too short for a safetensors file.", source);
  std::memcpy(&length, file.data(), sizeof(length));
  file.remove_prefix(sizeof(length));
  TESSERA_CHECK(length <= kLargestHeader,
                "{}: not a safetensors file, or its header is over the limit of {} bytes.", source,
                kLargestHeader);
  TESSERA_CHECK(length <= file.size(), "{}: the file is truncated inside its header.", source);
  const auto header = parse_json(file.substr(0, length), source);
  TESSERA_CHECK(header.is_object(), "{}: the header is not a JSON object.", source);
  const auto data = file.substr(length);
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::tuple<int64_t, size_t, std::string>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      const auto& tensor = tensors[name] =
          parse_entry(entry, data, fmt::format("{}: {}", source, name));
      ranges.emplace_back(tensor.bytes.data() - data.data(), tensor.bytes.size(), name);
    }
  }
  std::ranges::sort(ranges);
  size_t covered = 0;
  for (const auto& [begin, size, name] : ranges) {
    TESSERA_CHECK(std::cmp_equal(begin, covered),
                  "{}: {} overlaps another tensor, or follows a gap.", source, name);
    covered += size;
  }
  TESSERA_CHECK(covered == data.size(), "{}: {} bytes follow the last tensor.", source,
                data.size() - covered);
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const Path& path, const std::vector<Entry>& entries,
                                     const std::map<std::string, std::string>& metadata)
    : file_(path) {
  Json header{{"__metadata__", metadata}};
  header["__metadata__"]["format"] = "pt";
  int64_t offset = 0;
  for (const auto& [name, dtype, sizes] : entries) {
    const auto* known = std::ranges::find(kDtypes, dtype, &Dtype::second);
    TESSERA_CHECK(known != kDtypes.end(), "{}: {} is of type {}, which safetensors lacks.",
                  path.string(), name, c10::toString(dtype));
    const int64_t end = offset + product(sizes) * static_cast<int64_t>(c10::elementSize(dtype));
    header[name] = {{"dtype", known->first}, {"shape", sizes}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  auto text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  file_.write({reinterpret_cast<const char*>(&length), sizeof(length)});
  file_.write(text);
}

void SafetensorsWriter::write(const at::Tensor& tensor) {
  file_.write(bytes_of(dense_on_host(tensor)));
}

}  // namespace tessera::detail
