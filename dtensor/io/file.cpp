#include <cstring>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <tessera/dtensor/io/file.h>
#include <tessera/dtensor/support/error.h>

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
  // A read maps its neighbours too, up to a huge page of them.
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
  TESSERA_CHECK(fsync(descriptor_) == 0, "cannot write {}: {}.", path_.string(),
                std::strerror(errno));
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

std::string_view as_utf8(std::string_view bytes, std::string& converted, std::string_view source) {
  using namespace std::string_view_literals;
  TESSERA_CHECK(!bytes.starts_with("\xFF\xFE\0\0"sv) && !bytes.starts_with("\0\0\xFE\xFF"sv),
                "{} is UTF-32. Save it as UTF-8.", source);
  const bool is_little = bytes.starts_with("\xFF\xFE");
  if (!is_little && !bytes.starts_with("\xFE\xFF")) {
    return bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  }
  std::u16string units;
  for (size_t next = 2; next + 1 < bytes.size(); next += 2) {
    const auto low = static_cast<uint8_t>(bytes[next + (is_little ? 0 : 1)]);
    units +=
        static_cast<char16_t>(static_cast<uint8_t>(bytes[next + (is_little ? 1 : 0)]) << 8 | low);
  }
  try {
    // The one conversion to UTF-8 that the standard library has not deprecated.
    converted = Path(units).string();
  } catch (const std::filesystem::filesystem_error&) {
    fail("{} starts as UTF-16, but is not valid. Save it as UTF-8.", source);
  }
  return converted;
}

}  // namespace tessera::detail
