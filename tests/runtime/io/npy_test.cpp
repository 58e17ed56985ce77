#include <tessera/runtime/io/npy.h>

#include "support/common.h"
#include "support/formats.h"

namespace tessera::testing {
namespace {

std::vector<int64_t> npy_values(const std::string& file) {
  const auto array = detail::parse_npy(file, "ids.npy");
  std::vector<int64_t> values;
  for (int64_t index = 0; index < array.size(); ++index) {
    values.push_back(array[index]);
  }
  return values;
}

void assert_npy_refused(const std::string& file, const std::string& cause) {
  assert_throws([&] { npy_values(file); }, {"ids.npy: ", cause});
}

TEST_CASE("a .npy file gives the extremes of every integer type") {
  const std::map<std::string, std::vector<int64_t>> extremes{
      {"|i1", {INT8_MIN, -1, INT8_MAX}},   {"|u1", {0, UINT8_MAX}},
      {"<i2", {INT16_MIN, -1, INT16_MAX}}, {"<u2", {0, UINT16_MAX}},
      {"<i4", {INT32_MIN, -1, INT32_MAX}}, {"<u4", {0, UINT32_MAX}},
      {"<i8", {INT64_MIN, -1, INT64_MAX}}, {"<u8", {0, INT64_MAX}}};
  for (const auto& [dtype, values] : extremes) {
    CHECK(npy_values(npy_of(values, dtype)) == values);
  }
  CHECK(npy_values(npy_of({})).empty());
}

TEST_CASE("a .npy file may be big-endian, of any version, with its keys in any order") {
  const std::vector<int64_t> expected{258, -2};
  for (const char version : {'\1', '\2', '\3'}) {
    CHECK(npy_values(npy_bytes(npy_header(">i2", "(2,)"), "\x01\x02\xff\xfe", version)) ==
          expected);
  }
  const auto* header = R"({"shape":( 2 , ),"fortran_order":True,"descr":"<i2"})";
  CHECK(npy_values(npy_bytes(header, "\x02\x01\xfe\xff")) == expected);
}

TEST_CASE("a .npy file that is not a 1-D array of integers is refused with the reason") {
  const std::string data(8, 'x');
  for (const char* dtype : {"<f4", "|b1", "|O", "<U1", "<i3", "<i16", ""}) {
    assert_npy_refused(npy_bytes(npy_header(dtype, "(2,)"), data), "must be integers");
  }
  for (const char* shape :
       {"()", "(1, 2)", "(2, 1)", "(-2,)", "(two,)", "(99999999999999999999,)"}) {
    assert_npy_refused(npy_bytes(npy_header("<i4", shape), data), "must be a 1-D array");
  }
  assert_npy_refused(npy_bytes("{'descr': [('id', '<i4')], 'shape': (2,)}", data), "descr");
  assert_npy_refused(npy_bytes("{'descr': '<i4'}", data), "shape");
  assert_npy_refused(npy_bytes("{'descr': '<i4', 'shape':", data), "shape");
  assert_npy_refused(npy_bytes(npy_header("<i4", "(2,)"), data, 4), "version 4");
  assert_npy_refused("1, 2, 3, 4, 5, 6, 7", "not a .npy file");
}

TEST_CASE("a .npy file must have exactly the bytes that its header promises") {
  const auto file = npy_of({1, 2, 3});
  for (size_t length = 0; length < file.size(); ++length) {
    assert_npy_refused(file.substr(0, length), "");
  }
  assert_npy_refused(file.substr(0, 30), "truncated inside its header");
  assert_npy_refused(file + "x", "promises 3 values of 4 bytes, but 13 bytes follow");
  assert_npy_refused(file + "xxxx", "but 16 bytes follow");
  // Times 4 bytes, this count wraps around to 4.
  assert_npy_refused(npy_bytes(npy_header("<i4", "(4611686018427387905,)"), "xxxx"), "promises");
}

TEST_CASE("a .npy header may have 64 KiB") {
  auto header = npy_header("|u1", "(1,)");
  header.resize(65536, ' ');
  CHECK(npy_values(npy_bytes(header, "A", 2)) == std::vector<int64_t>{65});
  assert_npy_refused(npy_bytes(header + " ", "A", 2), "limit of 65536 bytes");
}

}  // namespace
}  // namespace tessera::testing
