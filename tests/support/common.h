#pragma once

#include <filesystem>
#include <fstream>

#include <torch/torch.h>

#include <tessera/tessera.h>
#include <tessera/testing/assertions.h>
#include <tessera/testing/comparison.h>
#include <tessera/testing/ranks.h>

namespace tessera::testing {

namespace F = torch::nn::functional;
namespace fs = std::filesystem;

inline DeviceMesh line_mesh(const World& world) {
  return {world, {{"x", world.size()}}};
}

/// The axes "dp" and "tp", the second of size 2.
inline DeviceMesh plane_mesh(const World& world) {
  return {world, {{"dp", world.size() / 2}, {"tp", 2}}};
}

inline at::Tensor counting(at::IntArrayRef sizes) {
  return torch::arange(c10::multiply_integers(sizes), at::kFloat).view(sizes);
}

inline at::Tensor local_part(const at::Tensor& tensor) {
  return DistributedTensor(tensor).to_local();
}

inline Placements placements_of(const at::Tensor& tensor) {
  return DistributedTensor(tensor).placements();
}

inline c10::Device device_of(const torch::nn::Module& module) {
  return module.parameters().at(0).device();
}

/// Two modules with equal parameters: one to parallelize, and its one-process reference.
template <typename Make>
auto twins(Make make) {
  manual_seed(1);
  auto first = make();
  manual_seed(1);
  return std::pair(first, make());
}

/// Runs backward from a fixed, uneven weighting of `output`.
inline void backward_from(const at::Tensor& output) {
  (output * counting(output.sizes()).sin().to(output.device())).sum().backward();
}

/// Every (dp_replicate, dp_shard, tp) for the world.
inline std::vector<ParallelDims> all_dims(const World& world) {
  std::vector<ParallelDims> found;
  for (int64_t replicas = 1; replicas <= world.size(); ++replicas) {
    for (int64_t shards = 1; shards <= world.size(); ++shards) {
      if (world.size() % (replicas * shards) == 0) {
        found.push_back({replicas, shards, world.size() / (replicas * shards)});
      }
    }
  }
  return found;
}

inline models::LlamaConfig tiny_llama() {
  models::LlamaConfig config{.vocab_size = 37,
                             .hidden_size = 16,
                             .intermediate_size = 22,
                             .num_hidden_layers = 2,
                             .num_attention_heads = 4,
                             .num_key_value_heads = 2};
  config.initializer_range = 0.2;
  return config;
}

inline std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  REQUIRE(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_file(const fs::path& path, std::string_view bytes) {
  REQUIRE((std::ofstream(path, std::ios::binary) << bytes).good());
}

/// A new folder, with a space in its name, that is removed at the end. Given a world, all its ranks
/// get the same one.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(std::optional<World> world = std::nullopt);
  ~TemporaryFolder();
  fs::path operator/(const fs::path& name) const { return path / name; }

  fs::path path;

 private:
  std::optional<World> world_;
};

}  // namespace tessera::testing
