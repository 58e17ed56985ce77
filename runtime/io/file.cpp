#include <algorithm>
#include <cstring>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utf8.h>

#include <tessera/runtime/io/file.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {

MappedFile::MappedFile(const Path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  TESSERA_CHECK(file >= 0, "cannot open {}: {}.", path.string(), std::strerror(errno));
  struct stat status{};
  const bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  const auto size = static_cast<size_t>(is_regular ? status.st_size : 0);
  void* memory = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  const int error = errno;
  close(file);
  TESSERA_CHECK(is_regular, "cannot read {}: it is not a regular file.", path.string());
  TESSERA_CHECK(memory != MAP_FAILED, "cannot read {}: {}.", path.string(), std::strerror(error));
  bytes_ = {static_cast<const char*>(memory), size};
}

MappedFile::~MappedFile() {
  munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::drop_pages(std::string_view part) const {
  // A page fault maps neighbouring pages too, up to 2 MiB of them, so those are dropped as well.
  constexpr size_t kReach = size_t{2} << 20;
  const size_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(bytes_.data());
  if (offset < bytes_.size()) {
    const size_t begin = offset / kReach * kReach;
    const auto around = bytes_.substr(begin, offset - begin + part.size() + kReach);
    madvise(const_cast<char*>(around.data()), around.size(), MADV_DONTNEED);
  }
}

OutputFile::OutputFile(Path path, bool append)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(),
                       O_WRONLY | O_CREAT | O_CLOEXEC | (append ? O_APPEND : O_TRUNC), 0666)) {
  TESSERA_CHECK(descriptor_ >= 0, "cannot write {}: {}.", path_.string(), std::strerror(errno));
}

OutputFile::~OutputFile() {
  close(descriptor_);
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    TESSERA_CHECK(written >= 0 || errno == EINTR, "cannot write {}: {}.", path_.string(),
                  std::strerror(errno));
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void OutputFile::sync() {
  // A pipe or a device has nothing to sync.
  TESSERA_CHECK(fsync(descriptor_) == 0 || errno == EINVAL, "cannot write {}: {}.", path_.string(),
                std::strerror(errno));
}

bool OutputFile::try_lock() {
  // Some file systems have no locks, and that is no reason to refuse them.
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool OutputFile::is_removed() const {
  struct stat status{};
  return fstat(descriptor_, &status) == 0 && status.st_nlink == 0;
}

void write_synced(const Path& path, std::string_view bytes) {
  OutputFile file(path);
  file.write(bytes);
  file.sync();
}

void make_folder(const Path& path) {
  std::error_code error;
  create_directories(path, error);
  TESSERA_CHECK(!error, "cannot make the folder {}: {}.", path.string(), error.message());
  TESSERA_CHECK(access(path.c_str(), W_OK) == 0, "cannot write to {}: {}.", path.string(),
                std::strerror(errno));
}

void sync_folder(const Path& path) {
  const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const bool synced = folder >= 0 && (fsync(folder) == 0 || errno == EINVAL);
  const int error = errno;
  close(folder);
  TESSERA_CHECK(synced, "cannot sync {}: {}.", path.string(), std::strerror(error));
}

std::string_view utf8_text(const MappedFile& file, const Path& path) {
  // In parts, so that a large text never counts as this process's memory.
  constexpr size_t kPartBytes = size_t{4} << 20;
  const auto bytes = file.bytes();
  for (size_t checked = 0; checked < bytes.size();) {
    const auto part = bytes.substr(checked, kPartBytes);
    const size_t valid = std::min<size_t>(
        utf8::find_invalid(part.begin(), part.end()) - part.begin(), part.find('\0'));
    // A character that straddles the part's end is checked again with the next part. So the text is
    // invalid only when a part has no valid start.
    TESSERA_CHECK(valid > 0,
                  "{}: line {} is not UTF-8 text. Save the file as UTF-8, or convert it with "
                  "`iconv -f ENCODING -t UTF-8`.",
                  path.string(), std::ranges::count(bytes.substr(0, checked), '\n') + 1);
    file.drop_pages(part);
    checked += valid;
  }
  return bytes.substr(utf8::starts_with_bom(bytes.begin(), bytes.end()) ? sizeof(utf8::bom) : 0);
}

}  // namespace tessera::detail
