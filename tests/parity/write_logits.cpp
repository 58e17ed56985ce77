// Writes a folder's logits for real_weights.py to compare: write_logits FOLDER TP EP INPUT OUTPUT.
// Both files are safetensors. The ranks that TP leaves over shard the weights and the batch.

#include <tessera/runtime/io/safetensors.h>
#include <tessera/tessera.h>

using namespace tessera;

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count == 6, "usage: write_logits FOLDER TP EP INPUT OUTPUT");
    const auto world = World::from_environment();
    const int64_t tp = std::stoll(arguments[2]);
    const auto mesh =
        ParallelDims{.dp_shard = world.size() / tp, .tp = tp, .ep = std::stoll(arguments[3])}
            .build_mesh(world);
    auto model = models::load(arguments[1], mesh);
    model->eval();

    const at::NoGradGuard no_grad;
    const tessera::detail::SafetensorsFile input(arguments[4]);
    const auto& stored = input.tensors.at("tokens");
    const auto tokens = stored.read(tessera::detail::whole_region(stored.sizes));
    const auto logits = full_tensor(model(shard_batch(tokens, ParallelMesh(mesh).batch())));
    if (world.rank() == 0) {
      tessera::detail::SafetensorsWriter(arguments[5],
                                         {{"logits", at::kFloat, logits.sizes().vec()}})
          .write(logits);
    }
  });
}
