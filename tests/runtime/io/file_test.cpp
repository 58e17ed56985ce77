#include <sys/stat.h>

#include <tessera/runtime/io/json.h>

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

TEST_CASE("text is UTF-8, with or without its mark, and anything else is told how to convert") {
  using namespace std::string_literals;
  const TemporaryFolder folder;
  const auto read = [&](const std::string& bytes) {
    write_file(folder / "file", bytes);
    return std::string(detail::utf8_text(detail::MappedFile(folder / "file"), "file"));
  };
  CHECK(read("é😀\r\n") == "é😀\r\n");
  CHECK(read("\xef\xbb\xbfé😀") == "é😀");
  // A character lies across the end of the first part that is checked.
  const auto large = std::string((4 << 20) - 1, 'a') + "😀\n";
  CHECK(read(large).size() == large.size());
  assert_throws([&] { read(large + "caf\xE9"); }, {"file: line 2", "UTF-8", "iconv"});
  for (const auto& bytes : {"\xff\xfe{\0}\0"s, "{\0}\0"s, "\xF0\x9F"s}) {
    assert_throws([&] { read(bytes); }, {"file: line 1", "UTF-8"});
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
