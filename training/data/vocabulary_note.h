#pragma once

#include <optional>

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// Marks a token folder with the vocabulary that made it. Another tokenizer's ids are often valid
/// numbers too, so nothing else would show that they stand for other text.
class VocabularyNote {
 public:
  explicit VocabularyNote(Path tokenizer) : tokenizer_(std::move(tokenizer)) {}

  void write_to(const Path& token_folder);
  /// Throws if the folder has the note of another vocabulary.
  void check(const Path& token_folder);

 private:
  const std::string& text();

  Path tokenizer_;
  std::optional<std::string> text_;
};

}  // namespace tessera::detail
