#include <fstream>
#include <mutex>
#include <thread>

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <tessera/runtime/support/openmp.h>

namespace tessera::detail {
namespace {

/// Gives up after two seconds, since anyone may hold this lock and a clash is rare without it.
void wait_for_turn(int folder) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

/// LLVM's OpenMP writes a marker file named by the process id, which repeats across containers that
/// share /dev/shm. It aborts on a marker that is still empty, so processes take turns to start it.
void start_in_turn() {
  const int folder = open("/dev/shm", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const auto unlock = c10::make_scope_exit([&] { close(folder); });
  wait_for_turn(folder);
  const auto mark = fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid());
  // Removes only an empty marker. OpenMP needs a written one to detect a second copy of itself in
  // this process.
  if (std::ifstream(mark).get() <= 0) {
    unlink(mark.c_str());
  }
  at::get_num_threads();
  unlink(mark.c_str());
}

}  // namespace

void start_openmp() {
  static std::once_flag once;
  std::call_once(once, start_in_turn);
}

}  // namespace tessera::detail
