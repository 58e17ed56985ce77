// Preloaded, it stretches the moments before a file in /dev/shm is made and before it is written.

#include <thread>

#include <dlfcn.h>
#include <fcntl.h>

using namespace std::chrono_literals;

extern "C" int shm_open(const char* name, int flags, mode_t mode) {
  const auto real = reinterpret_cast<decltype(&shm_open)>(dlsym(RTLD_NEXT, "shm_open"));
  std::this_thread::sleep_for(100ms);
  const int file = real(name, flags, mode);
  if (file >= 0 && (flags & O_CREAT) != 0) {
    std::this_thread::sleep_for(400ms);
  }
  return file;
}
