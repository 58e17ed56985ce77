#include <sys/stat.h>

#include <tessera/dtensor/io/json.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

TEST_CASE("a path that is not a regular file is an error at once, and an empty file is empty") {
  const TemporaryFolder folder;
  REQUIRE(mkfifo((folder / "pipe").c_str(), 0600) == 0);
  const auto open = [&](const char* name) {
    return [&, name] { detail::MappedFile(folder / name); };
  };
  assert_throws(open("absent"), {"absent", "No such file"});
  assert_throws(open("pipe"), {"pipe", "not a regular file"});
  assert_throws(open("."), {"not a regular file"});
  write_file(folder / "empty", "");
  CHECK(detail::MappedFile(folder / "empty").bytes().empty());
}

TEST_CASE("a write that fails names the file and the cause") {
  const TemporaryFolder folder;
  write_file(folder / "file", "");
  assert_throws([] { detail::OutputFile("/dev/full").write("x"); }, {"/dev/full", "No space left"});
  assert_throws([&] { detail::write_synced(folder / "no/file", "x"); },
                {"no/file", "No such file"});
  assert_throws([&] { detail::make_folder(folder / "file/sub"); }, {"file/sub", "Not a directory"});
}

TEST_CASE("JSON reads the same from UTF-8 and UTF-16, with a byte order mark") {
  const TemporaryFolder folder;
  std::string little = "\xff\xfe";
  std::string big = "\xfe\xff";
  for (const char16_t unit : std::u16string(u"{\"name\":\r\n\"é😀\"}")) {
    little += {static_cast<char>(unit), static_cast<char>(unit >> 8)};
    big += {static_cast<char>(unit >> 8), static_cast<char>(unit)};
  }
  for (const auto& text : {std::string("\xef\xbb\xbf{\"name\":\"é😀\"}"), little, big}) {
    write_file(folder / "file.json", text);
    CHECK(detail::read_json(folder / "file.json").at("name").get<std::string>() == "é😀");
  }
}

TEST_CASE("JSON that is malformed, ambiguous or over a limit is refused with the file's name") {
  const TemporaryFolder folder;
  const auto read = [&] { detail::read_json(folder / "file.json"); };
  const auto refused = [&](const std::string& text, const std::string& cause) {
    write_file(folder / "file.json", text);
    assert_throws(read, {"file.json: ", cause});
  };
  const auto nested = [](size_t depth) {
    return "{\"key\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  refused("", "not valid JSON");
  refused("{\n\"key\": 1,\n}", "line 3");
  refused("{} {}", "not valid JSON");
  refused(R"({"key": 1e999})", "overflow");
  refused("[1]", "expected a JSON object");
  refused(R"({"outer": {"key": 1, "key": 2}})", "\"key\" appears twice");
  refused(nested(65), "deeper than 64");
  refused(nested(100'000), "deeper than 64");
  write_file(folder / "file.json", nested(64));
  CHECK_NOTHROW(read());
  write_file(folder / "file.json", R"({"first": {"key": 1}, "key": {"key": 2}})");
  CHECK_NOTHROW(read());
  resize_file(folder / "file.json", 100'000'001);
  assert_throws(read, {"file.json: ", "100000000 bytes at most"});
}

}  // namespace
}  // namespace tessera::testing
