#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tessera::detail {

using Path = std::filesystem::path;

/// A regular file, mapped for reading. Only the pages that are touched are read.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }
  /// Stops counting the pages around `part` as this process's memory. A part of another file is
  /// ignored.
  void drop_pages(std::string_view part) const;

 private:
  std::string_view bytes_;
};

/// A new file. Every failure, a full disk included, is an error that names it.
class OutputFile {
 public:
  explicit OutputFile(Path path, bool append = false);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  /// Unbuffered.
  void write(std::string_view bytes);
  /// Returns once the contents are on disk.
  void sync();
  /// Locks the file until it is closed. False if another process has locked it.
  bool try_lock();
  /// Whether the file has lost its name since it was opened.
  bool is_removed() const;

 private:
  Path path_;
  int descriptor_;
};

void write_synced(const Path& path, std::string_view bytes);
/// Makes a folder and its parents, unless it exists. Throws unless it can be written to.
void make_folder(const Path& path);
/// Makes a folder's entries durable.
void sync_folder(const Path& path);

/// The file's text, without any byte order mark. Throws unless it is UTF-8 with no zero byte.
std::string_view utf8_text(const MappedFile& file, const Path& path);

}  // namespace tessera::detail
