#include <ranges>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/fsdp/fully_shard.h>
#include <tessera/fsdp/unit.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera {

using namespace detail;

namespace {

bool is_among(const at::Tensor& tensor, const Tensors& others) {
  return std::ranges::any_of(others,
                             [&](const at::Tensor& other) { return other.is_same(tensor); });
}

std::vector<NamedParameter> untaken_parameters(const torch::nn::Module& module,
                                               const DeviceMesh& mesh, std::string_view operation,
                                               const Tensors& ignored = {}) {
  auto parameters = distinct_parameters(module);
  std::erase_if(parameters, [](const NamedParameter& parameter) {
    const auto slot = slot_of(parameter.tensor);
    return slot && slot->bucket;
  });
  for (const auto& [name, tensor] : parameters) {
    const auto spec = spec_on(tensor, mesh);
    TESSERA_CHECK(
        spec->layout == spec->layout.replicated_on(mask_of(mesh)) || is_among(tensor, ignored),
        "{}: {} is {}, so {} cannot be used for data parallelism too. To leave it as it is, list "
        "it in fully_shard's `ignored`.",
        operation, name, spec->to_string(), mesh.to_string());
  }
  return parameters;
}

void join(const std::shared_ptr<Bucket>& bucket, const std::shared_ptr<ParameterSlot>& slot) {
  slot->bucket = bucket;
  bucket->members.push_back(slot);
}

Layout layout_on(const at::Tensor& tensor, const DeviceMesh& mesh) {
  const auto layout = spec_on(tensor, mesh)->layout;
  return layout.is_replicated() ? replicated_layout(mesh, tensor.sizes()) : layout;
}

}  // namespace

void ShardedUnit::unshard() const {
  unit_->unshard();
}

void ShardedUnit::reshard() const {
  unit_->reshard();
}

ShardedUnit fully_shard(torch::nn::Module& module, const DeviceMesh& mesh,
                        const FullyShardOptions& options) {
  TESSERA_CHECK(
      mesh.ndim() <= 2,
      "fully_shard: the mesh must have one axis, or two to replicate and to shard, but is "
      "{}. Slice or flatten it.",
      mesh.to_string());
  const auto along = mesh[mesh.axis_names().back()];
  TESSERA_CHECK(!options.offload || along.size() > 1,
                "fully_shard: offload needs two ranks or more to shard over, but the mesh is {}.",
                mesh.to_string());
  const auto parameters = untaken_parameters(module, mesh, "fully_shard", options.ignored);
  auto description = fmt::format("{} {}", options.reshard_after_forward, options.offload);
  std::vector<Layout> layouts;
  std::vector<bool> shards;
  for (const auto& [name, tensor] : parameters) {
    auto& layout = layouts.emplace_back(layout_on(tensor, mesh));
    const bool is_sharded =
        shards.emplace_back(tensor.dim() > 0 && !is_among(tensor, options.ignored));
    const Shard placement(is_sharded && options.shard_dim ? options.shard_dim(tensor) : 0);
    if (is_sharded) {
      layout = place(layout, along, {placement}, "fully_shard: " + name);
    }
    description += is_sharded ? to_string(placement) : "ignored";
  }
  check_module(module, mesh, "fully_shard", description);
  const auto unit = std::make_shared<Unit>(mesh, options.reshard_after_forward);
  const auto bucket = std::make_shared<Bucket>(mask_of(mesh));
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto slot = distribute_parameter(
        parameters[index], mesh, layouts[index],
        {.storage = shards[index] ? mask_of(along) : 0, .is_offloaded = options.offload});
    join(bucket, slot);
    unit->add(*state_of(parameters[index].tensor), slot->identity);
  }
  adopt_module(module, mesh);
  return ShardedUnit(unit);
}

void replicate(torch::nn::Module& module, const DeviceMesh& mesh, const ReplicateOptions& options) {
  check_module(module, mesh, "replicate", std::to_string(options.bucket_bytes));
  const auto parameters = untaken_parameters(module, mesh, "replicate");
  std::shared_ptr<Bucket> bucket;
  int64_t bytes = 0;
  // Backward reaches parameters in about the reverse of their order.
  for (const auto& parameter : parameters | std::views::reverse) {
    if (!bucket || bytes >= options.bucket_bytes) {
      bucket = std::make_shared<Bucket>(mask_of(mesh));
      bytes = 0;
    }
    // Count the global size, not the shard's, so that all ranks form the same buckets.
    bytes += parameter.tensor.numel() * parameter.tensor.element_size();
    join(bucket, distribute_parameter(parameter, mesh, layout_on(parameter.tensor, mesh)));
  }
  adopt_module(module, mesh);
}

}  // namespace tessera
