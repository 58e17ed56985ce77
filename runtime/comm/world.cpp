#include <iterator>
#include <sstream>

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>

#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/allocator.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/openmp.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

using namespace detail;

namespace {

c10::Device choose_device(const WorldOptions& options, const Job& job) {
  const auto gpus = at::hasCUDA() ? static_cast<int64_t>(at::getNumGPUs()) : 0;
  const bool wants_host = options.backend == BackendKind::SharedMemory;
  const auto type = options.device.value_or(gpus > 0 && !wants_host ? at::kCUDA : at::kCPU);
  if (type == at::kCPU) {
    TESSERA_CHECK(options.backend != BackendKind::Nccl,
                  "World: the nccl backend needs the cuda device, and there are {} GPUs.", gpus);
    return at::kCPU;
  }
  TESSERA_CHECK(type == at::kCUDA, "World: the device must be cpu or cuda.");
  TESSERA_CHECK(gpus > 0, "World: the cuda device was asked for, but LibTorch finds no GPU.");
  TESSERA_CHECK(!wants_host, "World: the shm backend is for the cpu device. Use nccl or gloo.");
  // Too few may be all that a launcher has given to this rank alone.
  const auto [users, user] = job.local_size <= gpus
                                 ? std::pair(job.local_size, job.local_rank)
                                 : std::pair(job.share.gpu_users, job.share.gpu_user);
  // NCCL lets ranks share a GPU if each poses as a host of its own.
  const bool poses_as_host =
      options.backend == BackendKind::Nccl && std::getenv("NCCL_HOSTID") != nullptr;
  TESSERA_CHECK(users <= gpus || options.backend == BackendKind::Gloo || poses_as_host,
                "World: NCCL needs a GPU for each rank, but {} ranks share {}. Use the gloo "
                "backend, or the cpu device.",
                users, gpus);
  const auto index = static_cast<c10::DeviceIndex>(user % gpus);
  at::accelerator::setDeviceIndex(index);
  return {at::kCUDA, index};
}

void set_threads(const WorldOptions& options, const Job& job) {
  if (options.threads) {
    TESSERA_CHECK(*options.threads > 0, "World: threads must be positive, not {}.",
                  *options.threads);
    at::set_num_threads(*options.threads);
  } else if (job.local_size > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) {
    at::set_num_threads(std::max(1, static_cast<int>(job.share.cores)));
  }
}

/// Ranks with different backends would wait for each other in different places.
void check_same_options(Job& job, const World& world, const WorldOptions& options) {
  constexpr std::array kBackends{"auto", "shm", "gloo", "nccl"};
  const auto all = job.exchange(
      fmt::format("world{}/options", WorldState::of(world).id), everyone_in(world).ranks(),
      fmt::format("backend {} and device {}", kBackends.at(static_cast<size_t>(options.backend)),
                  c10::DeviceTypeName(world.device().type(), /*lower_case=*/true)),
      options.timeout, "make a World");
  for (int64_t rank = 1; rank < job.size; ++rank) {
    if (auto& activity = Activity::get(); all[rank] != all[0]) {
      activity.blame(fmt::format("{}: asks for {}, but {} for {}.", activity.name({rank}),
                                 all[rank], activity.name({0}), all[0]));
    }
  }
}

/// Gives every rank the state of rank 0's generators, which stay as they are there. It goes through
/// the job, so that no backend connects before a collective needs it.
void share_generators(Job& job, const World& world, const WorldOptions& options) {
  for (const auto device : {c10::Device(at::kCPU), world.device()}) {
    auto generator = at::globalContext().defaultGenerator(device);
    const auto state = generator.get_state();
    const std::span bytes(state.data_ptr<uint8_t>(), state.numel());
    std::istringstream numbers(job.exchange(
        fmt::format("world{}/{} generator", WorldState::of(world).id,
                    c10::DeviceTypeName(device.type())),
        everyone_in(world).ranks(), job.rank == 0 ? fmt::format("{}", fmt::join(bytes, " ")) : "",
        options.timeout)[0]);
    std::copy_n(std::istream_iterator<int>(numbers), bytes.size(), bytes.begin());
    generator.set_state(state);
    if (world.device().is_cpu()) {
      return;
    }
  }
}

}  // namespace

World World::from_environment(const WorldOptions& options) {
  static int64_t worlds = 0;
  TESSERA_CHECK(options.timeout.count() > 0, "World: the timeout must be positive.");
  start_openmp();
  auto& job = Job::get(options.timeout);
  World world(std::make_shared<WorldState>(job.rank, job.size, job.local_rank, options,
                                           choose_device(options, job), worlds++,
                                           &job_transport()));
  set_threads(options, job);
  if (options.keeps_freed_memory) {
    keep_freed_memory();
  }
  check_same_options(job, world, options);
  share_generators(job, world, options);
  return world;
}

int64_t World::rank() const {
  return state_->rank;
}

int64_t World::size() const {
  return state_->size;
}

int64_t World::local_rank() const {
  return state_->local_rank;
}

c10::Device World::device() const {
  return state_->device;
}

std::string World::backend() const {
  return std::string(everyone_in(*this).backend_name(device()));
}

void World::barrier() const {
  const ScopedValue<std::string_view> op(Recording::op, "barrier");
  everyone_in(*this).share({0});
}

std::vector<std::string> last_collectives() {
  return Activity::get().history();
}

int run_main(const std::function<void()>& body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    Job::report(error);
    return 1;
  }
}

}  // namespace tessera
