#include <cstring>
#include <fstream>

#include <sys/stat.h>

#include <tessera/runtime/support/error.h>
#include <tessera/training/report/log_file.h>

namespace tessera::detail {

LogFile::LogFile(const Path& path) : path_(path), file_(path, /*append=*/true) {
  if (is_regular_file(path_)) {
    TESSERA_CHECK(file_.try_lock(), "another job is writing to {}. Name another file.",
                  path_.string());
    struct stat status{};
    stat(path_.c_str(), &status);
    inode_ = status.st_ino;
    size_ = status.st_size;
  }
}

void LogFile::check_in_place() const {
  struct stat status{};
  TESSERA_CHECK(!inode_ || (stat(path_.c_str(), &status) == 0 && status.st_ino == inode_ &&
                            static_cast<size_t>(status.st_size) == size_),
                "{} was removed, replaced or edited during the run, so it is not complete.",
                path_.string());
}

void LogFile::append(std::string_view bytes) {
  check_in_place();
  file_.write(bytes);
  size_ += bytes.size();
}

void LogFile::overwrite(size_t offset, std::string_view bytes) {
  check_in_place();
  std::fstream file(path_, std::ios::in | std::ios::out | std::ios::binary);
  file.seekp(static_cast<std::streamoff>(offset)) << bytes << std::flush;
  TESSERA_CHECK(file.good(), "cannot write {}: {}.", path_.string(), std::strerror(errno));
  size_ = std::max(size_, offset + bytes.size());
}

void LogFile::truncate(size_t size) {
  check_in_place();
  resize_file(path_, size);
  size_ = size;
}

}  // namespace tessera::detail
