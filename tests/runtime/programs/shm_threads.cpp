// The shared-memory protocol with threads as ranks, since ThreadSanitizer sees only one process.

#include <future>
#include <numeric>

#include <fmt/format.h>
#include <sys/mman.h>

#include <tessera/runtime/comm/shm/shm_channel.h>

#include "mixed_collectives.h"

int main() {
  using namespace std::chrono_literals;
  using tessera::detail::ShmChannel;
  constexpr int64_t kCollectives = 5000;
  for (const auto& [size, spin_time] : {std::pair(2, 100us), {3, 0us}, {8, 0us}}) {
    const size_t bytes = ShmChannel::bytes_for(size);
    const std::shared_ptr<void> memory(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
        [bytes](void* start) { munmap(start, bytes); });
    tessera::detail::Ranks ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::vector<std::future<void>> threads;
    for (const int64_t rank : ranks) {
      threads.push_back(std::async(std::launch::async, [&, rank] {
        const auto backend =
            make_shm_backend(ShmChannel({ranks, rank, "", 1min}, memory, spin_time));
        tessera::testing::run_mixed_collectives(*backend, rank, size, kCollectives);
      }));
    }
    for (auto& thread : threads) {
      thread.get();
    }
    fmt::print("{} collectives on {} threads were right\n", kCollectives, size);
  }
}
