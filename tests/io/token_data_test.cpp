#include <tessera/training/token_file.h>

#include "io/formats.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

std::vector<int64_t> up_to(int64_t count) {
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

std::vector<int64_t> listed(const at::Tensor& tensor) {
  const auto dense = tensor.contiguous();
  return {dense.data_ptr<int64_t>(), dense.data_ptr<int64_t>() + dense.numel()};
}

TEST_CASE("unshuffled sequences overlap by their last target, and start over at the end") {
  const TemporaryFolder folder;
  write_file(folder / "ids.npy", npy_of(up_to(12)));
  const TokenData data(folder / "ids.npy", {.sequence_length = 3});
  CHECK(data.sequences() == 3);
  const auto batch = data.batch(2, 2);
  assert_close(batch.inputs, torch::tensor({{6, 7, 8}, {0, 1, 2}}), kExact);
  assert_close(batch.targets, torch::tensor({{7, 8, 9}, {1, 2, 3}}), kExact);
  CHECK(TokenData(folder / "ids.npy", {.sequence_length = 11}).sequences() == 1);
  assert_throws([&] { data.batch(-1, 1); }, {"position (-1)"});
}

TEST_CASE("each shuffled pass takes every sequence once, whatever the batch size") {
  const TemporaryFolder folder;
  for (const int64_t count : {1, 2, 3, 16, 17, 100}) {
    write_file(folder / "ids.npy", npy_of(up_to(count + 1)));
    const TokenData data(folder / "ids.npy", {.sequence_length = 1, .shuffle_seed = 0});
    const auto passes = data.batch(0, 2 * count).inputs;
    for (const auto& pass : passes.chunk(2)) {
      CHECK(std::ranges::is_permutation(listed(pass), up_to(count)));
    }
    assert_close(data.batch(count - 1, 2).inputs, passes.narrow(0, count - 1, 2), kExact);
  }
}

TEST_CASE("the shuffled order differs by seed and by pass, and is fixed across versions") {
  const TemporaryFolder folder;
  write_file(folder / "ids.npy", npy_of(up_to(11)));
  const auto order = [&](uint64_t seed, int64_t pass) {
    const TokenData data(folder / "ids.npy", {.sequence_length = 1, .shuffle_seed = seed});
    return fmt::format("{}", listed(data.batch(10 * pass, 10).inputs));
  };
  CHECK(std::set{order(0, 0), order(0, 1), order(1, 0), order(1, 1)}.size() == 4);
  // A checkpoint holds only a position in this order.
  CHECK(order(0, 0) == "[8, 4, 7, 0, 5, 1, 3, 2, 6, 9]");
}

TEST_CASE("text is read as unsigned bytes, and a .npy file under any name as ids") {
  const TemporaryFolder folder;
  write_file(folder / "text", "é\r\n");
  CHECK(listed(read_tokens(folder / "text")) == std::vector<int64_t>{0xc3, 0xa9, 13, 10});
  write_file(folder / "ids.bin", npy_of({40000, 2}, "<u2"));
  CHECK(listed(read_tokens(folder / "ids.bin")) == std::vector<int64_t>{40000, 2});
}

TEST_CASE("a text gives the same tokens with a byte order mark, and in UTF-16") {
  using namespace std::string_literals;
  const TemporaryFolder folder;
  for (const auto& saved : {"a\xC3\xA9\n"s, "\xEF\xBB\xBF\141\xC3\xA9\n"s,
                            "\xFF\xFE\141\0\xE9\0\n\0"s, "\xFE\xFF\0a\0\xE9\0\n"s}) {
    write_file(folder / "a text.txt", saved);
    CHECK(listed(read_tokens(folder / "a text.txt")) == std::vector<int64_t>{97, 195, 169, 10});
    CHECK(detail::text_oddities(folder / "a text.txt", folder.path).empty());
  }
}

TEST_CASE("line ends and encodings that change a text's tokens are named") {
  using namespace std::string_literals;
  const TemporaryFolder folder;
  for (const auto& [saved, cause] :
       {std::pair("a\r\nb"s, "CRLF"), std::pair("caf\xE9"s, "not UTF-8"),
        std::pair("a\0b\0"s, "UTF-16")}) {
    write_file(folder / "text.txt", saved);
    CHECK(read_tokens(folder / "text.txt").numel() == 4);
    const auto oddities = detail::text_oddities(folder / "text.txt");
    REQUIRE(oddities.size() == 1);
    CHECK(oddities[0].find(cause) != std::string::npos);
  }
}

TEST_CASE("text for a model that has a tokenizer is noted, and token ids are not") {
  const TemporaryFolder folder;
  write_file(folder / "tokenizer.json", "{}");
  write_file(folder / "text.txt", "words");
  write_file(folder / "ids.npy", npy_of({5, 6}));
  const auto oddities = detail::text_oddities(folder / "text.txt", folder.path);
  REQUIRE(oddities.size() == 1);
  CHECK(oddities[0].find("tokenizer") != std::string::npos);
  CHECK(detail::text_oddities(folder / "ids.npy", folder.path).empty());
}

TEST_CASE("the token -100 reads as 0 and stays as a target to ignore") {
  const TemporaryFolder folder;
  write_file(folder / "ids.npy", npy_of({5, -100, 6}));
  const auto batch = TokenData(folder / "ids.npy", {.sequence_length = 2}).batch(0, 1);
  CHECK(listed(batch.inputs) == std::vector<int64_t>{5, 0});
  CHECK(listed(batch.targets) == std::vector<int64_t>{-100, 6});
}

TEST_CASE("data that would train on nonsense is refused with the file and the cause") {
  const TemporaryFolder folder;
  const auto refused = [&](const char* name, const std::string& bytes, const std::string& cause) {
    write_file(folder / name, bytes);
    assert_throws(
        [&] { TokenData(folder / name, {.sequence_length = 2, .vocab_size = 10}).batch(0, 2); },
        {name, cause});
  };
  refused("ids.npy", npy_of({1, 2, 3, 4, 10}), "token 10 at position 4 is outside");
  refused("ids.npy", npy_of({1, -1, 3}), "token -1 at position 1");
  refused("ids.npy", npy_of({1, -100, 3}, "<u8"), "position 1");
  refused("ids.npy", npy_of({1, 2}), "has 2 tokens, but one sequence of 2 needs 3");
  refused("empty.txt", "", "has 0 tokens");
  refused("ids.npy", "1 2 3 4 5 6 7 8 9", "not a .npy file");
  refused("wide.txt", std::string("\xFF\xFE\0\0a\0\0\0", 8), "UTF-32");
  refused("broken.txt",
          "\xFF\xFE\x01\xDC"
          "abcdefgh",
          "starts as UTF-16");
  refused("ids.npz", "PK\x03\x04 and so on", "archive");
  refused("text.gz", "\x1f\x8b and so on", "archive");
  refused("data.arrow", "\xff\xff\xff\xff and so on", "table");
  refused("text.bz2", "BZh91AY&SY and so on", "archive");
  refused("texts.tar", std::string(257, '\0') + "ustar" + '\0', "archive");
  refused("ids.safetensors", little_endian(2, 8) + "{\"ids\"", "archive");
  refused("ids.bin", little_endian(0x000300020001, 6), "how wide its token ids are");
}

}  // namespace
}  // namespace tessera::testing
