// Times `infer_plan` on a model that gets no memory: bench_infer [MODEL [RANKS]].

#include <chrono>
#include <iostream>

#include <tessera/runtime/comm/world_state.h>
#include <tessera/tessera.h>

using namespace tessera;

int main(int count, char** arguments) {
  return run_main([&] {
    const auto config = models::read_config(count > 1 ? arguments[1] : "llama3-70b");
    const int64_t ranks = count > 2 ? std::stoll(arguments[2]) : 8;
    const DeviceMesh mesh(tessera::detail::dry_run_world(0, ranks), {{"tp", ranks}});
    const DeferredInit deferred(mesh);
    auto model = models::build(config);

    const auto start = std::chrono::steady_clock::now();
    const auto plan =
        infer_plan(*model, {at::randint(config.outline().vocab_size, {1, 2048}, at::kLong)}, mesh);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    std::cout << plan << "Inferred in " << seconds.count() << " s.\n";
  });
}
