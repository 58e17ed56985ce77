#pragma once

#include <optional>

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// A file that a run writes as it goes, and holds against other jobs. A write to a file that has
/// been removed would succeed and be lost, so each write first checks that the file is still there.
class LogFile {
 public:
  explicit LogFile(const Path& path);

  const Path& path() const { return path_; }
  /// False for a pipe or a device, which can only be appended to.
  bool is_regular() const { return inode_.has_value(); }
  /// Throws if something else has removed, replaced or resized the file.
  void check_in_place() const;

  void append(std::string_view bytes);
  void overwrite(size_t offset, std::string_view bytes);
  void truncate(size_t size);

 private:
  Path path_;
  OutputFile file_;
  std::optional<uint64_t> inode_;
  size_t size_ = 0;
};

}  // namespace tessera::detail
