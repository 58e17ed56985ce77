// A rank that reduces along both axes of a mesh until it is stopped, or goes wrong as it is told.
//   faulty_rank FAULT VICTIM auto|shm|gloo TIMEOUT_SECONDS
// It marks its progress with files in the working directory.

#include <csignal>
#include <fstream>
#include <thread>

#include <sys/resource.h>
#include <unistd.h>

#include <tessera/runtime/job/rank_variables.h>
#include <tessera/runtime/support/error.h>
#include <tessera/tessera.h>

namespace {

using namespace std::chrono_literals;
using namespace tessera;

void mark(const std::string& name, int64_t rank) {
  const auto draft = fmt::format("draft-{}", rank);
  std::ofstream(draft) << getpid();
  std::filesystem::rename(draft, fmt::format("{}-{}", name, rank));
}

/// Loading takes unequal times, which a short timeout would otherwise have to cover.
void start_together(const tessera::detail::RankVariables& place, int64_t absent) {
  mark("loaded", place.rank);
  for (int64_t rank = 0; rank < place.size; ++rank) {
    while (rank != absent && !std::filesystem::exists(fmt::format("loaded-{}", rank))) {
      std::this_thread::sleep_for(10ms);
    }
  }
}

void reduce_along(const DeviceMesh& axis) {
  const auto sum = DistributedTensor::from_local(torch::ones({3}), axis, {Partial()},
                                                 {.shape = std::vector<int64_t>{3}, .check = false})
                       .full_tensor();
  TESSERA_CHECK(sum.sum().item<int64_t>() == 3 * axis.size(), "a sum is wrong");
}

/// The last stage's loss throws once, and the program tries again.
void retry_a_step(const World& world) {
  torch::nn::Sequential model(torch::nn::Linear(2, 2), torch::nn::Linear(2, 2));
  Pipeline pipeline(world, *model, chain_of(model), {PipelineLayout::split_at({"1"})});
  const auto batch = torch::ones({2, 2});
  try {
    pipeline.forward_backward(batch, batch, [](const auto&, const auto&) -> at::Tensor {
      throw std::runtime_error("the disk is on fire");
    });
  } catch (const std::runtime_error&) {
    pipeline.forward_backward(batch, batch,
                              [](const auto& output, const auto&) { return output.sum(); });
  }
}

void run(const std::string& fault, int64_t victim, const std::string& backend, double timeout) {
  const auto place = tessera::detail::read_rank_variables();
  const bool is_victim = place.rank == victim;
  const auto suffers = [&](std::string_view name) { return is_victim && fault == name; };
  start_together(place, fault == "absent" ? victim : -1);
  TESSERA_CHECK(fault != "mistake", "a mistake that every rank makes");
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  if (const rlimit small{4096, 4096}; suffers("small-files")) {
    setrlimit(RLIMIT_FSIZE, &small);
  }
  if (suffers("slow-exit")) {
    std::atexit([] { std::this_thread::sleep_for(1h); });
  }
  const auto world = World::from_environment(
      {.backend = backend == "gloo" || suffers("backend") ? BackendKind::Gloo
                  : backend == "shm"                      ? BackendKind::SharedMemory
                                                          : BackendKind::Auto,
       .device = at::kCPU,
       .timeout = std::chrono::milliseconds(std::llround(1000 * timeout))});
  if (fault == "retry") {
    retry_a_step(world);
    return;
  }
  const int64_t width = world.size() % 2 == 0 && !suffers("mesh") ? 2 : world.size();
  const DeviceMesh mesh(world, {{"dp", world.size() / width}, {"tp", width}});
  const auto step = [&] {
    reduce_along(mesh["tp"]);
    reduce_along(mesh["dp"]);
    std::this_thread::sleep_for(20ms);
  };
  if (fault == "none" || fault == "small-files" || fault == "twice" || fault == "linger") {
    step();
    const auto attempt = tessera::detail::environment_variable("TORCHELASTIC_RESTART_COUNT");
    TESSERA_CHECK(!suffers("twice") || attempt == "2", "attempt {} fails", attempt);
    fmt::print("rank {} of {} is local rank {}, over {}\n", world.rank(), world.size(),
               world.local_rank(), world.backend());
    std::this_thread::sleep_for(suffers("linger") ? 2s : 0s);
    return;
  }
  // Long enough for a heartbeat to have told of a collective.
  for (int count = 0; count < 20; ++count) {
    step();
  }
  mark("ready", world.rank());
  TESSERA_CHECK(!suffers("throw") && !suffers("uncaught") && !suffers("throw-while-busy"),
                "the disk is on fire");
  if (suffers("exit") || suffers("slow-exit")) {
    std::exit(3);
  }
  if (suffers("hang") || fault == "throw-while-busy") {
    std::this_thread::sleep_for(1h);
  }
  if (suffers("other-axis")) {
    reduce_along(mesh["dp"]);
    reduce_along(mesh["dp"]);
  }
  while (!suffers("return")) {
    step();
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const auto body = [&] {
    run(words.at(0), std::stoll(words.at(1)), words.at(2), std::stod(words.at(3)));
  };
  if (words.at(0) == "uncaught") {
    body();
  }
  return run_main(body);
}
