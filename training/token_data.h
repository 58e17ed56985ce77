#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

namespace tessera {

namespace detail {
class PackedRows;
class TokenFile;
}  // namespace detail

/// One path, or a list of them.
struct DataFiles : std::vector<std::filesystem::path> {
  DataFiles() = default;
  DataFiles(std::initializer_list<std::filesystem::path> paths) : vector(paths) {}
  /// An empty path makes an empty list.
  template <std::convertible_to<std::filesystem::path> One>
  DataFiles(const One& path) : vector(std::filesystem::path(path).empty() ? 0 : 1, path) {}
};

struct TokenDataOptions {
  int64_t sequence_length = 128;
  /// A token outside it is an error.
  int64_t vocab_size = INT64_MAX;
  /// Each pass over the data has an order of its own, set by this alone. Without it, file order.
  std::optional<uint64_t> shuffle_seed;
  /// The source of the model that the data is for. Text is refused if that has a tokenizer.
  std::filesystem::path model;
  /// The tokens after a file's last whole sequence make one more, and are not left out.
  bool pads_last_sequence = false;
  /// What errors call a token folder, if not by its path.
  std::map<std::filesystem::path, std::string> names;
  /// If false, each example of a token folder starts a row, and a batch has no `documents`. That is
  /// for a causal model that cannot keep the examples of one row apart.
  bool packs_examples = true;
};

struct TokenBatch {
  /// Both are [sequences, length]. `targets` is `inputs` one token on.
  at::Tensor inputs;
  at::Tensor targets;
  /// Numbers the examples of each row, for the model's `documents`. It is undefined unless the data
  /// has a token folder.
  at::Tensor documents;
};

/// Training sequences from files: each a 1-D .npy of integers, or the bytes of a UTF-8 text.
/// Sequence i of a file is its tokens i * length to (i + 1) * length, the last being only a target.
/// The token -100 is padding: it is never a target, and as an input it reads as 0. No real token
/// may follow it among a sequence's inputs.
///
/// A path may also be a token folder, as `tessera tokenize` writes it. The examples of those are
/// packed into sequences, which follow the sequences of the files.
class TokenData {
 public:
  TokenData(const DataFiles& paths, const TokenDataOptions& options);

  int64_t sequences() const;
  /// `count` sequences from place `position` of the endless order. It is the same on every rank.
  /// Throws if a file that it reads has changed.
  TokenBatch batch(int64_t position, int64_t count) const;

 private:
  int64_t sequence_at(int64_t position) const;
  void check_row(const detail::TokenFile& file, int64_t start, std::span<const int64_t> row) const;

  TokenDataOptions options_;
  std::vector<std::shared_ptr<const detail::TokenFile>> files_;
  /// The number of each file's first sequence, and then the count of all.
  std::vector<int64_t> starts_{0};
  std::shared_ptr<detail::PackedRows> packed_;
};

/// All the tokens of such a file, such as a prompt, as a 1-D tensor. `model` is as in
/// TokenDataOptions.
at::Tensor read_tokens(const std::filesystem::path& path, const std::filesystem::path& model = {});

}  // namespace tessera
