#include <bit>

#include <ATen/ATen.h>

#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/hash.h>
#include <tessera/training/token_data.h>
#include <tessera/training/token_file.h>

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

}  // namespace

at::Tensor read_tokens(const std::filesystem::path& path) {
  const TokenFile file(path);
  const auto& tokens = file.tokens();
  TESSERA_CHECK(tokens.size() > 0, "{} has no tokens.", path.string());
  auto result = at::empty({tokens.size()}, at::kLong);
  std::generate_n(result.data_ptr<int64_t>(), tokens.size(),
                  [&, index = int64_t{0}]() mutable { return tokens[index++]; });
  return result;
}

TokenData::TokenData(const std::filesystem::path& path, const TokenDataOptions& options)
    : name_(path.string()), options_(options), file_(std::make_shared<TokenFile>(path)) {
  TESSERA_CHECK(options.sequence_length > 0, "TokenData: the sequence length must be positive.");
  TESSERA_CHECK(file_->tokens().size() > options.sequence_length,
                "{} has {} tokens, but one sequence of {} needs {}.", name_, file_->tokens().size(),
                options.sequence_length, options.sequence_length + 1);
}

int64_t TokenData::sequences() const {
  return (file_->tokens().size() - 1) / options_.sequence_length;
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
      const int64_t token = *next++ = file_->tokens()[index];
      TESSERA_CHECK((token >= 0 && token < options_.vocab_size) ||
                        (token == kPadding && file_->tokens().is_signed),
                    "{}: token {} at position {} is outside the model's vocabulary of {}.", name_,
                    token, index, options_.vocab_size);
    }
  }
  return {tokens.narrow(1, 0, length).clamp_min(0), tokens.narrow(1, 1, length).contiguous()};
}

}  // namespace tessera
