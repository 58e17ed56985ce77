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

 private:
  Path path_;
  int descriptor_;
};

void write_synced(const Path& path, std::string_view bytes);
/// Makes it, with its parents, unless it exists. Throws unless it can be written to.
void make_folder(const Path& path);
/// Makes a folder's entries durable.
void sync_folder(const Path& path);

/// UTF-8 without a byte order mark, from that or from UTF-16 with one, as Windows saves text. The
/// result views `bytes`, or else `converted`. Errors start with `source`.
std::string_view as_utf8(std::string_view bytes, std::string& converted, std::string_view source);

}  // namespace tessera::detail
