#include <cstring>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/data/token_file.h>

namespace tessera::detail {

TokenFile::TokenFile(const Path& path) : name_(path.string()) {
  const MappedFile file(path);
  path_ = absolute(path);
  stamp_ = stamp_of(open());
  is_text_ = !is_npy(file.bytes()) && path.extension() != ".npy";
  if (is_text_) {
    const auto failure = failure_of([&] { format_.bytes = utf8_text(file, path); });
    TESSERA_CHECK(failure.empty(),
                  "{} Unpack an archive or a table first, and write token ids with numpy.save.",
                  failure);
  } else {
    format_ = parse_npy(file.bytes(), name_);
  }
  size_ = format_.size();
  offset_ = std::exchange(format_.bytes, {}).data() - file.bytes().data();
}

TokenFile::Stamp TokenFile::stamp_of(const Descriptor& opened) {
  struct stat status{};
  fstat(opened.get(), &status);
  return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

Descriptor TokenFile::open() const {
  Descriptor opened(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  TESSERA_CHECK(opened, "cannot open {}: {}.", name_, std::strerror(errno));
  return opened;
}

void TokenFile::read(const Descriptor& opened, int64_t first, std::span<int64_t> tokens) const {
  std::string bytes(tokens.size() * format_.width, '\0');
  for (int64_t done = 0, count = 0; done < std::ssize(bytes); done += count) {
    count = TEMP_FAILURE_RETRY(pread(opened.get(), &bytes[done], bytes.size() - done,
                                     offset_ + first * format_.width + done));
    TESSERA_CHECK(count >= 0, "cannot read {}: {}.", name_, std::strerror(errno));
    TESSERA_CHECK(count > 0 && stamp_of(opened) == stamp_, "{} has changed since it was opened.",
                  name_);
  }
  auto values = format_;
  values.bytes = bytes;
  for (int64_t index = 0; index < values.size(); ++index) {
    tokens[index] = values[index];
  }
}

}  // namespace tessera::detail
