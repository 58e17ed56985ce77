#include <iterator>
#include <numeric>
#include <sstream>

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <c10/util/env.h>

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

/// How many ranks use the GPUs that this rank sees, and its place among them.
std::pair<int64_t, int64_t> users_of_gpus(const Job& job, int64_t gpus) {
  // Too few may be all that a launcher has given to this rank alone.
  return job.local_size <= gpus ? std::pair(job.local_size, job.local_rank)
                                : std::pair(job.share.gpu_users, job.share.gpu_user);
}

Ranks ranks_of(const Job& job) {
  Ranks ranks(job.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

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
  const auto [users, user] = users_of_gpus(job, gpus);
  // NCCL lets ranks share a GPU if each poses as a host of its own.
  const bool poses_as_host = std::getenv("NCCL_HOSTID") != nullptr;
  TESSERA_CHECK(users <= gpus || options.backend != BackendKind::Nccl || poses_as_host,
                "World: NCCL needs a GPU for each rank, but {} ranks share {}. Use the auto or "
                "gloo backend, or the cpu device.",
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
      fmt::format("world{}/options", WorldState::of(world).id), ranks_of(job),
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

/// NCCL refuses two ranks on one GPU. If any host has such ranks, the whole job takes Gloo, since
/// the ranks of a group must use one backend. It must come before the world's first group is made.
void avoid_nccl_on_shared_gpus(Job& job, const World& world) {
  auto& state = WorldState::of(world);
  if (state.options.backend != BackendKind::Auto || !world.device().is_cuda()) {
    return;
  }
  const auto gpus = static_cast<int64_t>(at::getNumGPUs());
  const auto all = job.exchange(fmt::format("world{}/gpus", state.id), ranks_of(job),
                                users_of_gpus(job, gpus).first > gpus ? "shared" : "own",
                                state.options.timeout, "make a World");
  if (std::ranges::count(all, "shared") > 0) {
    state.options.backend = BackendKind::Gloo;
    if (job.rank == 0) {
      fmt::print(stderr, "Note: ranks share a GPU, so they use Gloo, which is slower than NCCL.\n");
    }
  }
}

/// After a timeout, NCCL's watchdog sleeps for four times this long before it aborts, which by
/// default keeps a failed job alive for another minute.
void shorten_nccl_watchdog_sleep() {
  if (at::hasCUDA()) {
    c10::utils::set_env("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000", /*overwrite=*/false);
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
  // Before the job starts threads, which may read the environment.
  shorten_nccl_watchdog_sleep();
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
  avoid_nccl_on_shared_gpus(job, world);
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
