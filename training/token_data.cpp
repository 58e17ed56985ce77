#include <bit>

#include <ATen/ATen.h>

#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/hash.h>
#include <tessera/training/token_data.h>

namespace tessera {

using namespace detail;

namespace {

constexpr int64_t kPadding = -100;

/// A permutation of 0 to `size` - 1 that needs no table: a Feistel network over the next power of
/// four, applied again until the result is in range.
uint64_t permuted(uint64_t index, uint64_t size, uint64_t key) {
  const int half = (static_cast<int>(std::bit_width(size - 1)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t low = index & mask;
      index = low << half | ((index >> half) ^ (mix(mix(key, round), low) & mask));
    }
  } while (index >= size);
  return index;
}

IntegerArray tokens_in(const MappedFile& file, const Path& path) {
  const auto bytes = file.bytes();
  // Any of these would pass for text, and the model would learn noise.
  constexpr std::array<std::string_view, 6> kPacked{"PK\x03\x04",
                                                    "\x1f\x8b",
                                                    "\x28\xb5\x2f\xfd",
                                                    "\xfd"
                                                    "7zXZ",
                                                    "PAR1\x15",
                                                    "ARROW1"};
  TESSERA_CHECK(std::ranges::none_of(kPacked, [&](auto start) { return bytes.starts_with(start); }),
                "{} is an archive or a table. Unpack its text, or write token ids with numpy.save.",
                path.string());
  if (is_npy(bytes) || path.extension() == ".npy") {
    return parse_npy(bytes, path.string());
  }
  TESSERA_CHECK(
      path.extension() != ".bin" || bytes.substr(0, 1 << 16).find('\0') == std::string_view::npos,
      "{}: a .bin file does not say how wide its token ids are. Convert it with "
      "numpy.save(\"ids.npy\", numpy.fromfile(FILE, DTYPE)).",
      path.string());
  return {bytes};
}

}  // namespace

at::Tensor read_tokens(const std::filesystem::path& path) {
  const MappedFile file(path);
  const auto tokens = tokens_in(file, path);
  TESSERA_CHECK(tokens.size() > 0, "{} has no tokens.", path.string());
  auto result = at::empty({tokens.size()}, at::kLong);
  std::generate_n(result.data_ptr<int64_t>(), tokens.size(),
                  [&, index = int64_t{0}]() mutable { return tokens[index++]; });
  return result;
}

TokenData::TokenData(const std::filesystem::path& path, const TokenDataOptions& options)
    : name_(path.string()), options_(options), file_(path), tokens_(tokens_in(file_, path)) {
  TESSERA_CHECK(options.sequence_length > 0, "TokenData: the sequence length must be positive.");
  TESSERA_CHECK(tokens_.size() > options.sequence_length,
                "{} has {} tokens, but one sequence of {} needs {}.", name_, tokens_.size(),
                options.sequence_length, options.sequence_length + 1);
}

int64_t TokenData::sequence_at(int64_t position) const {
  const int64_t index = position % sequences();
  if (!options_.shuffle_seed) {
    return index;
  }
  return static_cast<int64_t>(
      permuted(index, sequences(), mix(mix(0, *options_.shuffle_seed), position / sequences())));
}

TokenBatch TokenData::batch(int64_t position, int64_t count) const {
  TESSERA_CHECK(position >= 0 && count >= 0,
                "TokenData: the position ({}) and the count ({}) must not be negative.", position,
                count);
  const int64_t length = options_.sequence_length;
  const auto tokens = at::empty({count, length + 1}, at::kLong);
  auto* next = tokens.data_ptr<int64_t>();
  for (int64_t row = 0; row < count; ++row) {
    const int64_t start = sequence_at(position + row) * length;
    for (int64_t index = start; index <= start + length; ++index) {
      const int64_t token = *next++ = tokens_[index];
      TESSERA_CHECK(
          (token >= 0 && token < options_.vocab_size) || (token == kPadding && tokens_.is_signed),
          "{}: token {} at position {} is outside the model's vocabulary of {}.", name_, token,
          index, options_.vocab_size);
    }
  }
  return {tokens.narrow(1, 0, length).clamp_min(0), tokens.narrow(1, 1, length).contiguous()};
}

}  // namespace tessera
