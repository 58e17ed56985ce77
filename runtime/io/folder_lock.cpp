#include <unistd.h>

#include <tessera/runtime/io/folder_lock.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {

FolderLock::FolderLock(Path folder)
    : folder_(std::move(folder)), is_new_(access(folder_.c_str(), F_OK) != 0) {
  // A holder that lets go removes the file, perhaps just after it was opened here.
  do {
    make_folder(folder_);
    TESSERA_CHECK(file_.emplace(folder_ / kFile, /*append=*/true).try_lock(),
                  "another job is writing to {}. Wait for it to end, or name another folder.",
                  folder_.string());
  } while (file_->is_removed());
}

FolderLock::~FolderLock() {
  std::error_code ignored;
  remove(folder_ / kFile, ignored);
  file_.reset();
  if (is_new_) {
    rmdir(folder_.c_str());
  }
}

}  // namespace tessera::detail
