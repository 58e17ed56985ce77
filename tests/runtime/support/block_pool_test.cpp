#include <filesystem>
#include <fstream>

#include <c10/core/CPUAllocator.h>
#include <sys/resource.h>

#include <tessera/runtime/support/block_pool.h>

#include "support/draw.h"

namespace tessera::testing {
namespace {

/// Takes and gives back blocks at random, checks that none overlap, and returns their addresses.
std::vector<std::byte*> churn(detail::BlockPool& pool) {
  Draw draw(property_seed());
  std::vector<std::byte*> addresses;
  std::map<std::byte*, size_t> live;
  for (int turn = 0; turn < 2000 || !live.empty(); ++turn) {
    if (!live.empty() && (turn >= 2000 || draw.flag())) {
      const auto block = std::next(live.begin(), draw.below(std::ssize(live)));
      REQUIRE(pool.give_back(block->first));
      live.erase(block);
      continue;
    }
    const size_t bytes = draw.between(1, int64_t{1} << draw.between(6, 24));
    auto* start = addresses.emplace_back(static_cast<std::byte*>(pool.take(bytes)));
    REQUIRE(reinterpret_cast<uintptr_t>(start) % 64 == 0);
    start[0] = start[bytes - 1] = std::byte{1};
    const auto above = live.lower_bound(start);
    REQUIRE((above == live.end() || start + bytes <= above->first));
    REQUIRE((above == live.begin() || std::prev(above)->first + std::prev(above)->second <= start));
    live.emplace(start, bytes);
  }
  return addresses;
}

TEST_CASE("a pool's blocks never overlap, and a repeated step comes to reuse the same ones") {
  detail::BlockPool pool;
  for (int step = 0; step < 5; ++step) {
    churn(pool);
  }
  CHECK(churn(pool) == churn(pool));
}

TEST_CASE("a pool joins freed neighbours, and refuses what it cannot have or did not give") {
  detail::BlockPool pool;
  void* whole = pool.take(3 << 20);
  pool.give_back(whole);
  for (void* part : {pool.take(1 << 20), pool.take(1 << 20), pool.take(1 << 20)}) {
    pool.give_back(part);
  }
  CHECK(pool.take(3 << 20) == whole);
  CHECK(pool.take(size_t{1} << 60U) == nullptr);
  CHECK(pool.take(SIZE_MAX) == nullptr);
  CHECK_FALSE(pool.give_back(&pool));
}

TEST_CASE("a pool asks for huge pages where the system has them") {
  detail::BlockPool pool;
  const auto address = reinterpret_cast<uintptr_t>(pool.take(1 << 20));
  std::ifstream mappings("/proc/self/smaps");
  bool is_inside = false;
  std::string flags;
  for (std::string line; std::getline(mappings, line);) {
    // A mapping's first line starts with its range of addresses, and its last has its flags.
    if (const size_t dash = line.find('-'); dash < line.find(' ')) {
      is_inside = std::stoull(line, nullptr, 16) <= address &&
                  address < std::stoull(line.substr(dash + 1), nullptr, 16);
    } else if (is_inside && line.starts_with("VmFlags:")) {
      flags = line;
    }
  }
  CHECK((flags.find(" hg") != std::string::npos) ==
        std::filesystem::exists("/sys/kernel/mm/transparent_hugepage"));
}

TEST_CASE_RANKS("a tensor that keeps growing among small objects holds no dead memory", 1) {
  // Set under ASan, which must see each block.
  unsetenv("MALLOC_MMAP_THRESHOLD_");
  World::from_environment({.device = at::kCPU, .threads = 1});
  CHECK(c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator());
  World::from_environment({.device = at::kCPU, .threads = 1, .keeps_freed_memory = true});
  const auto peak_kibibytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  const int64_t before = peak_kibibytes();
  auto cache = torch::ones({1 << 20});
  Tensors kept;
  for (int step = 0; step < 200; ++step) {
    cache = at::cat({cache, torch::ones({1 << 12})});
    kept.push_back(torch::ones({1000}));
  }
  CHECK(peak_kibibytes() - before < 6 * cache.nbytes() / 1024);
  assert_throws([] { at::empty({int64_t{1} << 58}); }, {"allocate"});
}

}  // namespace
}  // namespace tessera::testing
