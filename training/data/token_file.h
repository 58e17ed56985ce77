#pragma once

#include <array>
#include <span>

#include <tessera/runtime/io/file.h>
#include <tessera/runtime/io/npy.h>
#include <tessera/runtime/job/sockets.h>

namespace tessera::detail {

/// The token ids of a .npy file, or the bytes of a UTF-8 text after any byte order mark. It is read
/// and not mapped, since a mapped file that shrinks kills its reader.
class TokenFile {
 public:
  explicit TokenFile(const Path& path);

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }
  bool is_text() const { return is_text_; }
  bool is_signed() const { return format_.is_signed; }

  /// Opens the file for `read`. No descriptor is kept, since a run may have more files than a
  /// process may open.
  Descriptor open() const;
  /// Fills `tokens` from token `first` on. Throws if the file has changed since it was first seen.
  void read(const Descriptor& opened, int64_t first, std::span<int64_t> tokens) const;

 private:
  /// The size in bytes, and the time of the last change in seconds and nanoseconds.
  using Stamp = std::array<int64_t, 3>;
  static Stamp stamp_of(const Descriptor& opened);

  std::string name_;
  Path path_;
  Stamp stamp_{};
  /// The width, sign and byte order of a token. Its `bytes` are empty.
  IntegerArray format_;
  int64_t offset_ = 0;
  int64_t size_ = 0;
  bool is_text_ = false;
};

}  // namespace tessera::detail
