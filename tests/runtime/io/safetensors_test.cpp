#include <tessera/runtime/io/safetensors.h>
#include <tessera/runtime/support/values.h>

#include "support/common.h"
#include "support/formats.h"

namespace tessera::testing {
namespace {

std::string entry_of(const std::string& name, const std::string& dtype, const std::string& shape,
                     const std::string& offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":{}}})", name, dtype, shape,
                     offsets);
}

std::string file_of(const std::vector<std::string>& entries, const std::string& data) {
  return safetensors_bytes(fmt::format("{{{}}}", fmt::join(entries, ",")), data);
}

at::Tensor whole(const detail::StoredTensor& stored) {
  return stored.read(detail::whole_region(stored.sizes));
}

void assert_weights_refused(const std::string& file, const std::string& cause) {
  assert_throws([&] { detail::parse_safetensors(file, "weights"); }, {"weights", cause});
}

TEST_CASE("safetensors gives the value 1 in every dtype, at an odd offset") {
  const std::vector<std::tuple<std::string, at::ScalarType, uint64_t>> ones{
      {"BOOL", at::kBool, 1},
      {"U8", at::kByte, 1},
      {"U16", at::kUInt16, 1},
      {"U32", at::kUInt32, 1},
      {"U64", at::kUInt64, 1},
      {"I8", at::kChar, 1},
      {"I16", at::kShort, 1},
      {"I32", at::kInt, 1},
      {"I64", at::kLong, 1},
      {"F16", at::kHalf, 0x3c00},
      {"BF16", at::kBFloat16, 0x3f80},
      {"F32", at::kFloat, 0x3f800000},
      {"F64", at::kDouble, 0x3ff0000000000000},
      {"F8_E4M3", at::kFloat8_e4m3fn, 0x38},
      {"F8_E5M2", at::kFloat8_e5m2, 0x3c}};
  for (const auto& [name, dtype, bits] : ones) {
    const auto width = static_cast<int>(c10::elementSize(dtype));
    auto header = "{" + entry_of("padding", "U8", "[1]", "[0,1]") + "," +
                  entry_of("scalar", name, "[]", fmt::format("[1,{}]", 1 + width)) + "}";
    header.resize(256, ' ');
    const auto file = safetensors_bytes(header, "x" + little_endian(bits, width));
    const auto scalar = whole(detail::parse_safetensors(file, "weights").at("scalar"));
    CHECK((scalar.scalar_type() == dtype));
    assert_close(scalar.to(at::kDouble), torch::ones({}, at::kDouble), kExact);
  }
}

TEST_CASE("a region of a stored tensor gives just those elements") {
  const auto file = file_of({entry_of("grid", "U8", "[3,4]", "[0,12]")}, "abcdefghijkl");
  const auto stored = detail::parse_safetensors(file, "weights").at("grid");
  CHECK(detail::bytes_of(stored.read({{{1, 3}}, {{0, 1}, {2, 4}}})) == "eghikl");
  CHECK(stored.read({{}, {{0, 4}}}).sizes().vec() == std::vector<int64_t>{0, 4});
}

TEST_CASE("written safetensors read back, with scalars, empty tensors and any strides") {
  const TemporaryFolder folder;
  const std::vector<std::pair<std::string, at::Tensor>> tensors{
      {"transposed \"é\"", counting({3, 5}).t()},
      {"empty", torch::zeros({2, 0})},
      {"byte", torch::tensor(7, at::kByte)},
      {"half", counting({3}).to(at::kBFloat16)}};
  std::vector<detail::SafetensorsWriter::Entry> entries;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  detail::SafetensorsWriter writer(folder / "file", entries);
  for (const auto& [name, tensor] : tensors) {
    writer.write(tensor);
  }
  const detail::SafetensorsFile file(folder / "file");
  CHECK(file.tensors.size() == tensors.size());
  for (const auto& [name, tensor] : tensors) {
    assert_close(whole(file.tensors.at(name)), tensor, kExact);
  }
  CHECK(file.file.bytes()[0] % 8 == 0);
}

TEST_CASE("a safetensors entry that cannot be right is refused by name") {
  const auto refused = [](const std::string& dtype, const std::string& shape,
                          const std::string& offsets, const std::string& cause) {
    assert_weights_refused(file_of({entry_of("bias", dtype, shape, offsets)}, "12345678"),
                           "bias: " + cause);
  };
  refused("F4", "[2]", "[0,8]", "the dtype \"F4\"");
  for (const char* shape : {"[-2]", "[2.0]", "[\"2\"]", "2", "null", "[9223372036854775808]"}) {
    refused("F32", shape, "[0,8]", "\"shape\" must be a list");
  }
  for (const char* offsets : {"[-8,0]", "[0,18446744073709551615]", "{}"}) {
    refused("F32", "[2]", offsets, "\"data_offsets\" must be a list");
  }
  for (const char* offsets : {"[0,4]", "[8,0]", "[8]", "[]", "[0,8,8]"}) {
    refused("F32", "[2]", offsets, "the shape [2] needs 8 bytes");
  }
  refused("F32", "[2]", "[4,12]", "the file is truncated. It lacks at least 4 bytes");
  refused("F32", "[0]", "[9,9]", "the file is truncated");
  // Times 4 bytes, this size wraps around to 8.
  refused("F32", "[4611686018427387906]", "[0,8]", "the shape [4611686018427387906] is too large");
  refused("F32", "[0,4294967296,4294967296]", "[0,0]", "the shape [0, 4294967296, 4294967296] is");
  assert_weights_refused(file_of({R"("bias":[1])"}, ""), "bias: it has no \"dtype\"");
  assert_weights_refused(file_of({R"("bias":{"dtype":"U8"})"}, ""), "bias: \"shape\"");
}

TEST_CASE("the tensors of a safetensors file must tile its data exactly") {
  const auto first = entry_of("first", "U8", "[2]", "[0,2]");
  const auto second = [](const char* offsets) { return entry_of("second", "U8", "[2]", offsets); };
  assert_weights_refused(file_of({first, second("[0,2]")}, "12"), "second overlaps");
  assert_weights_refused(file_of({first, second("[1,3]")}, "123"), "second overlaps");
  assert_weights_refused(file_of({first, second("[3,5]")}, "12345"), "follows a gap");
  assert_weights_refused(file_of({first}, "12345"), "3 bytes follow the last tensor");
  assert_weights_refused(file_of({first, first}, "12"), "\"first\" appears twice");
  const auto file = file_of({second("[2,4]"), first}, "1234");
  CHECK(detail::parse_safetensors(file, "weights").at("second").bytes == "34");
  for (size_t length = 0; length < file.size(); ++length) {
    assert_weights_refused(file.substr(0, length), length < 8 ? "too short" : "truncated");
  }
}

TEST_CASE("a safetensors header is a JSON object of 100 MB at most, and a shape has 32 dims") {
  assert_weights_refused(little_endian(100'000'000, 8) + "{}", "truncated inside its header");
  assert_weights_refused(little_endian(100'000'001, 8) + "{}", "limit of 100000000 bytes");
  assert_weights_refused(little_endian(UINT64_MAX, 8) + "{}", "limit of 100000000 bytes");
  assert_weights_refused(safetensors_bytes("[]"), "not a JSON object");
  assert_weights_refused(safetensors_bytes(""), "not valid JSON");
  assert_weights_refused(safetensors_bytes("{\"\xff\":1}"), "not valid JSON");
  assert_weights_refused("version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
  const auto with_dims = [](size_t dims) {
    return file_of({entry_of("deep", "U8", fmt::format("{}", std::vector(dims, 1)), "[0,1]")}, "x");
  };
  const auto deepest = with_dims(32);
  CHECK(whole(detail::parse_safetensors(deepest, "weights").at("deep")).dim() == 32);
  assert_weights_refused(with_dims(33), "at most 32");
}

}  // namespace
}  // namespace tessera::testing
