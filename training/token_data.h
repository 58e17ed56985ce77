#pragma once

#include <filesystem>

#include <ATen/core/Tensor.h>

namespace tessera {

namespace detail {
class TokenFile;
}

struct TokenDataOptions {
  int64_t sequence_length = 128;
  /// A token outside it is an error.
  int64_t vocab_size = INT64_MAX;
  /// Each pass over the data has an order of its own, set by this alone. Without it, file order.
  std::optional<uint64_t> shuffle_seed;
};

struct TokenBatch {
  /// Both are [sequences, length]. `targets` is `inputs` one token on.
  at::Tensor inputs;
  at::Tensor targets;
};

/// Training sequences from a memory-mapped file: a 1-D .npy of integers, or the bytes of a text.
/// Sequence i is tokens i * length to (i + 1) * length, the last being only a target.
/// The token -100 is padding: it is never a target, and as an input it reads as 0.
class TokenData {
 public:
  TokenData(const std::filesystem::path& path, const TokenDataOptions& options);

  int64_t sequences() const;
  /// `count` sequences from place `position` of the endless order. It is the same on every rank.
  TokenBatch batch(int64_t position, int64_t count) const;

 private:
  int64_t sequence_at(int64_t position) const;

  std::string name_;
  TokenDataOptions options_;
  std::shared_ptr<const detail::TokenFile> file_;
};

/// All the tokens of such a file, such as a prompt, as a 1-D tensor.
at::Tensor read_tokens(const std::filesystem::path& path);

}  // namespace tessera
