#pragma once

#include <array>

#include <tessera/training/data/token_file.h>

namespace tessera::detail {

/// The files of a token folder, as docs/data.md describes them.
inline constexpr std::array kTokenFolderFiles{"ids.npy", "targets.npy", "examples.npy"};

bool is_token_folder(const Path& path);

/// The examples of token folders, packed in their order into rows of one length. An example of n
/// tokens takes n - 1 places, since its last token is only a target. One that does not fit the rest
/// of a row starts the next.
class PackedRows {
 public:
  /// Places that no example takes are left as they are.
  struct Row {
    std::span<int64_t> inputs;
    std::span<int64_t> targets;
    std::span<int64_t> documents;
  };

  /// Without `shares_rows`, every example starts a row.
  PackedRows(int64_t length, int64_t vocab_size, bool shares_rows = true)
      : length_(length), vocab_size_(vocab_size), shares_rows_(shares_rows) {}

  /// Throws if an example is longer than a row and may not be split. Errors start with `name`.
  void add(const Path& folder, std::string name);
  /// The least length of row that `add` takes for this folder.
  static int64_t longest_unsplittable(const Path& folder);
  int64_t size() const { return std::ssize(starts_); }
  void read(int64_t index, const Row& row) const;

 private:
  struct Source {
    std::string name;
    TokenFile ids;
    TokenFile targets;
    TokenFile examples;
  };
  struct Example {
    int64_t end;
    int64_t line;
    bool may_split;
  };
  struct Place {
    auto operator<=>(const Place&) const = default;

    size_t source;
    int64_t example;
    int64_t token;
  };

  static std::vector<Example> examples_from(const TokenFile& list, int64_t first);
  void read_piece(const Source& source, int64_t line, int64_t first, int64_t count, const Row& row,
                  int64_t offset) const;

  int64_t length_;
  int64_t vocab_size_;
  bool shares_rows_;
  std::vector<Source> sources_;
  std::vector<Place> starts_;
  /// The places that are left in the last row.
  int64_t room_ = 0;
};

}  // namespace tessera::detail
