#pragma once

#include <optional>

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// Makes a folder, and holds it against other processes until this one lets go or dies. A folder
/// that it made is removed again if it stays empty.
class FolderLock {
 public:
  /// The file that is locked, since a lock on the folder itself would not reach other hosts over
  /// NFS.
  static constexpr const char* kFile = ".lock";

  /// Throws if another process holds the folder.
  explicit FolderLock(Path folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  Path folder_;
  bool is_new_;
  std::optional<OutputFile> file_;
};

}  // namespace tessera::detail
