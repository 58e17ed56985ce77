#include <random>

#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <tessera/runtime/comm/shm/shm_channel.h>
#include <tessera/runtime/job/sockets.h>
#include <tessera/runtime/support/error.h>

// The memory is a nameless file that others open through its creator's /proc entry. So only the
// same user can reach it, /dev/shm's size does not limit it, and it ends with its last user.
namespace tessera::detail {
namespace {

using namespace std::chrono_literals;

/// Spinning wins while each rank has a core, since a rank that has slept is slow to start again.
/// With fewer cores it only starves the rank being awaited.
std::chrono::microseconds choose_spin_time() {
  return Job::get().share.cores >= 1 ? 20ms : 0ms;
}

void check_system_call(bool succeeded, std::string_view action) {
  TESSERA_CHECK(succeeded, "cannot {} ({})", action, c10::utils::str_error(errno));
}

Descriptor create_segment(const std::string& name, size_t bytes) {
  // Going over this limit would kill the process.
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  TESSERA_CHECK(bytes <= limit.rlim_cur, "may not make a file of {} bytes (see ulimit -f)", bytes);
  Descriptor file(memfd_create(name.c_str(), MFD_CLOEXEC));
  check_system_call(file && fchmod(file.get(), S_IRUSR | S_IWUSR) == 0 &&
                        fallocate(file.get(), 0, 0, static_cast<off_t>(bytes)) == 0,
                    "make shared memory");
  return file;
}

/// Opens the first rank's file through /proc. In another container that path is missing, or leads
/// to an unrelated file, so the file's name is checked first.
Descriptor open_segment(const std::string& path, const std::string& name) {
  std::array<char, 128> target{};
  check_system_call(readlink(path.c_str(), target.data(), target.size() - 1) > 0,
                    "see the first rank's memory");
  TESSERA_CHECK(std::string_view(target.data()).starts_with("/memfd:" + name),
                "does not see the same processes as the first rank");
  Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  check_system_call(static_cast<bool>(file), "open the first rank's memory");
  return file;
}

std::shared_ptr<void> map_segment(const Descriptor& file, size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  check_system_call(memory != MAP_FAILED, "map shared memory");
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

std::vector<std::string> exchange_among(const Membership& members, std::string_view step,
                                        const std::string& text) {
  return Job::get().exchange(fmt::format("{}/shm-{}", members.key, step), members.ranks, text,
                             members.timeout, "connect " + name_ranks(members.ranks));
}

}  // namespace

std::shared_ptr<void> map_on_all(const Membership& members, std::string_view purpose, size_t bytes,
                                 std::string& obstacle) {
  auto& job = Job::get();
  const auto exchange = [&](std::string_view step, const std::string& text) {
    return exchange_among(members, fmt::format("{}-{}", purpose, step), text);
  };
  Descriptor file;
  std::shared_ptr<void> memory;
  std::string trouble;
  const auto attempt = [&](const std::function<Descriptor()>& get_file) {
    try {
      file = get_file();
      memory = map_segment(file, bytes);
    } catch (const std::exception& error) {
      trouble = fmt::format("rank {} {}", job.rank, message_of(error));
    }
  };
  std::random_device random;
  const auto name = fmt::format("tessera-{:08x}{:08x}", random(), random());
  if (members.index == 0) {
    attempt([&] { return create_segment(name, bytes); });
  }
  const auto card =
      exchange("card", fmt::format("/proc/{}/fd/{} {}", getpid(), file.get(), name))[0];
  if (const size_t gap = card.find(' '); members.index != 0) {
    attempt([&] { return open_segment(card.substr(0, gap), card.substr(gap + 1)); });
  }
  for (const auto& other : exchange("mapped", trouble)) {
    if (!other.empty()) {
      obstacle = other;
      return nullptr;
    }
  }
  return memory;
}

std::unique_ptr<Backend> make_shm_backend(const Membership& members, std::string& obstacle) {
  const auto& node = Job::get().node;
  if (const auto nodes = exchange_among(members, "node", node);
      std::ranges::count(nodes, node) < std::ssize(nodes)) {
    return nullptr;
  }
  auto memory =
      map_on_all(members, "channel", ShmChannel::bytes_for(members.ranks.size()), obstacle);
  return memory ? make_shm_backend(ShmChannel(members, std::move(memory), choose_spin_time()))
                : nullptr;
}

}  // namespace tessera::detail
