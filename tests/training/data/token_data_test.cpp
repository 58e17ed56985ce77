#include "support/common.h"
#include "support/formats.h"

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

TEST_CASE("a byte order mark is no token") {
  const TemporaryFolder folder;
  write_file(folder / "a text.txt", "\xEF\xBB\xBF\141\xC3\xA9\n");
  CHECK(listed(read_tokens(folder / "a text.txt")) == std::vector<int64_t>{97, 195, 169, 10});
}

TEST_CASE("no sequence spans two files, and the last of each may be padded") {
  const TemporaryFolder folder;
  write_file(folder / "first.npy", npy_of({1, 2, 3, 4}));
  write_file(folder / "second.npy", npy_of({5, 6, 7}, "<u2"));
  const auto targets = [&](bool pads) {
    const TokenData data({folder / "first.npy", folder / "second.npy"},
                         {.sequence_length = 2, .pads_last_sequence = pads});
    return listed(data.batch(0, data.sequences()).targets);
  };
  CHECK(targets(false) == std::vector<int64_t>{2, 3, 6, 7});
  CHECK(targets(true) == std::vector<int64_t>{2, 3, 4, -100, 6, 7});
}

TEST_CASE("text for a model that has a tokenizer is refused, and token ids are not") {
  const TemporaryFolder folder;
  write_file(folder / "tokenizer.json", "{}");
  write_file(folder / "text.txt", "words");
  write_file(folder / "ids.npy", npy_of({5, 6}));
  for (const auto& model : {folder.path, folder / "config.json"}) {
    const TokenDataOptions options{.sequence_length = 1, .model = model};
    assert_throws([&] { TokenData(folder / "text.txt", options); }, {"text.txt", "tokenizer"});
    CHECK(TokenData(folder / "ids.npy", options).sequences() == 1);
  }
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
  refused("labels.npy", npy_of({1, 2, -100, 3, 4}), "the -100 at position 2 has real tokens");
  refused("wide.txt", std::string("\xFF\xFE\141\0b\0", 6), "iconv");
  refused("text.gz", "\x1f\x8b and so on", "archive");
  refused("ids.bin", little_endian(0x000300020001, 6), "numpy.save");
}

}  // namespace
}  // namespace tessera::testing
