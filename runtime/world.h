#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <c10/core/Device.h>

namespace tessera {

namespace detail {
struct WorldState;
}

/// Auto is NCCL for CUDA tensors, shared memory for CPU ranks of one host, and otherwise Gloo.
enum class BackendKind : uint8_t { Auto, SharedMemory, Gloo, Nccl };

struct WorldOptions {
  BackendKind backend = BackendKind::Auto;
  /// By default CUDA where there is a GPU. Local rank i takes GPU i.
  std::optional<c10::DeviceType> device;
  /// How long any collective may wait.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// Compute threads of this rank. By default OMP_NUM_THREADS, or else cores / local ranks.
  std::optional<int> threads;
  /// Keeps freed CPU memory for later tensors, so that each step does not fault it in again. That
  /// speeds up training on CPUs, but resident memory stays at its peak. It changes malloc's
  /// settings and LibTorch's CPU allocator for the rest of the process.
  bool keeps_freed_memory = false;
};

/// All the ranks of a job. A cheap handle.
class World {
 public:
  /// Joins the job that `tessera run`, torchrun, mpirun or srun started, or is a world of one rank.
  /// Every rank must call it. It gives all of them the state of rank 0's default generators.
  static World from_environment(const WorldOptions& options = {});

  int64_t rank() const;
  int64_t size() const;
  int64_t local_rank() const;
  c10::Device device() const;
  /// The backend between all ranks on `device()`: "shm", "gloo", "nccl", or "none" for one rank.
  std::string backend() const;
  /// Returns when every rank has called it.
  void barrier() const;

 private:
  friend struct detail::WorldState;

  explicit World(std::shared_ptr<detail::WorldState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::WorldState> state_;
};

/// The last 32 collectives that this rank started, oldest first, a line each. When a job fails,
/// each rank also writes them into the folder that TESSERA_HISTORY_DIR names, if it is set.
std::vector<std::string> last_collectives();

/// Runs the body of `main` and returns an exit status. If the body throws, the other ranks are
/// stopped, and the job's first error is printed once, with its rank and host, and no stack trace.
int run_main(const std::function<void()>& body);

}  // namespace tessera
