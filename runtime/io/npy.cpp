#include <charconv>

#include <tessera/runtime/io/npy.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kLargestNpyHeader = 65536;

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

/// The header is a Python dict. This finds the quoted or bracketed value of one of its keys.
std::string_view field(std::string_view header, std::string_view key, std::string_view source) {
  const size_t colon = header.find(':', header.find(key));
  const auto rest = colon == std::string_view::npos ? "" : trimmed(header.substr(colon + 1));
  const size_t end =
      rest.empty() ? std::string_view::npos : rest.find(rest[0] == '(' ? ')' : rest[0], 1);
  TESSERA_CHECK(end != std::string_view::npos,
                "{}: the header has no plain \"{}\". Token ids must be a 1-D array of integers.",
                source, key);
  return rest.substr(1, end - 1);
}

}  // namespace

int64_t IntegerArray::operator[](int64_t index) const {
  uint64_t value = 0;
  for (int byte = 0; byte < width; ++byte) {
    value = value << 8 |
            static_cast<uint8_t>(bytes[index * width + (is_big_endian ? byte : width - 1 - byte)]);
  }
  const int unused = 64 - 8 * width;
  return is_signed ? static_cast<int64_t>(value << unused) >> unused : static_cast<int64_t>(value);
}

bool is_npy(std::string_view file) {
  return file.starts_with(kMagic);
}

IntegerArray parse_npy(std::string_view file, std::string_view source) {
  TESSERA_CHECK(is_npy(file) && file.size() >= 12,
                "{}: not a .npy file. Write one with numpy.save.", source);
  const int version = static_cast<uint8_t>(file[kMagic.size()]);
  TESSERA_CHECK(version >= 1 && version <= 3, "{}: .npy version {} is not supported.", source,
                version);
  const IntegerArray length{file.substr(8), version == 1 ? 2 : 4};
  file.remove_prefix(8 + length.width);
  TESSERA_CHECK(length[0] <= kLargestNpyHeader, "{}: the header is over the limit of {} bytes.",
                source, kLargestNpyHeader);
  TESSERA_CHECK(length[0] <= std::ssize(file), "{}: the file is truncated inside its header.",
                source);
  const auto header = file.substr(0, length[0]);
  const auto type = field(header, "descr", source);
  const auto is_one_of = [&](size_t index, std::string_view allowed) {
    return allowed.find(type[index]) != std::string_view::npos;
  };
  TESSERA_CHECK(
      type.size() == 3 && is_one_of(0, "<>|=") && is_one_of(1, "iu") && is_one_of(2, "1248"),
      "{}: token ids must be integers, but the dtype is \"{}\".", source, type);
  const auto shape = trimmed(field(header, "shape", source));
  int64_t count = -1;
  const auto* end = std::from_chars(shape.data(), shape.data() + shape.size(), count).ptr;
  TESSERA_CHECK(count >= 0 && trimmed(shape.substr(end - shape.data())) == ",",
                "{}: token ids must be a 1-D array, but the shape is ({}). Flatten it.", source,
                shape);
  const IntegerArray array{file.substr(length[0]), type[2] - '0', type[1] == 'i', type[0] == '>'};
  TESSERA_CHECK(array.size() == count && array.bytes.size() % array.width == 0,
                "{}: the header promises {} values of {} bytes, but {} bytes follow it.", source,
                count, array.width, array.bytes.size());
  return array;
}

}  // namespace tessera::detail
