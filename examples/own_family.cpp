// Registers a model family from outside the library, and trains it with the stock trainer:
//
//     tessera run -n 2 build/bin/own_family README.md

#include <fstream>

#include <unistd.h>

#include <tessera/tessera.h>

using namespace tessera;
using namespace tessera::models;

struct CappedConfig : LlamaConfig {
  double logit_cap = 30;
};

void capped_keys(CappedConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys("logit_cap", config.logit_cap);
}

DecoderParts capped_parts(const CappedConfig& config) {
  return {.shape = config, .head_norm = HeadNorm::EachHead, .logit_cap = config.logit_cap};
}

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count == 2, "usage: own_family DATA");
    register_family(
        decoder_family("capped", "CappedForCausalLM", CappedConfig(), capped_keys, capped_parts));

    // A config.json of the new family, for new weights.
    const auto world = World::from_environment();
    const auto config =
        std::filesystem::temp_directory_path() / ("capped-" + std::to_string(getpid()) + ".json");
    std::ofstream(config) << config_json(CappedConfig{{}, /*logit_cap=*/10});
    train(world,
          {.model = config, .data = arguments[1], .steps = 10, .dims = {.tp = world.size()}});
    remove(config);
  });
}
