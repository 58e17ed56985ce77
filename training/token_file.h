#pragma once

#include <tessera/dtensor/io/file.h>
#include <tessera/dtensor/io/npy.h>

namespace tessera::detail {

/// The token ids of a .npy file, or the bytes of a text. A byte order mark is not part of the text,
/// and UTF-16 is read into memory as UTF-8. All else stays mapped.
class TokenFile {
 public:
  explicit TokenFile(const Path& path);

  const IntegerArray& tokens() const { return tokens_; }

 private:
  MappedFile file_;
  std::string converted_;
  IntegerArray tokens_;
};

/// A sentence for each thing near the start of a text that makes its bytes differ from those of
/// the same text in plain UTF-8, and one if the folder of `model` shows that it expects other ids.
std::vector<std::string> text_oddities(const Path& path, const Path& model = {});

}  // namespace tessera::detail
