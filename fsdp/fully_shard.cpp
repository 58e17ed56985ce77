#include <ranges>

#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/fsdp/fully_shard.h>
#include <tessera/fsdp/unit.h>
#include <tessera/plans/parameters.h>

namespace tessera {

using namespace detail;

namespace {

std::vector<NamedParameter> untaken_parameters(const torch::nn::Module& module,
                                               const DeviceMesh& mesh, std::string_view operation) {
  auto parameters = distinct_parameters(module);
  std::erase_if(parameters, [](const NamedParameter& parameter) {
    const auto slot = slot_of(parameter.tensor);
    return slot && slot->bucket;
  });
  for (const auto& [name, tensor] : parameters) {
    const auto spec = spec_on(tensor, mesh);
    TESSERA_CHECK(spec->layout == spec->layout.replicated_on(mask_of(mesh)),
                  "{}: {} is {}, so {} cannot be used for data parallelism too.", operation, name,
                  spec->to_string(), mesh.to_string());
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
  const auto parameters = untaken_parameters(module, mesh, "fully_shard");
  auto description = fmt::format("{} {}", options.reshard_after_forward, options.offload);
  std::vector<Layout> layouts;
  for (const auto& [name, tensor] : parameters) {
    const bool stays_whole =
        tensor.dim() == 0 || std::ranges::any_of(options.ignored, [&](const auto& other) {
          return other.is_same(tensor);
        });
    const Placement placement = stays_whole
                                    ? Placement(Replicate())
                                    : Shard(options.shard_dim ? options.shard_dim(tensor) : 0);
    layouts.push_back(place(layout_on(tensor, mesh), along, {placement}, "fully_shard: " + name));
    description += to_string(placement);
  }
  check_module(module, mesh, "fully_shard", description);
  const auto unit = std::make_shared<Unit>(mesh, options.reshard_after_forward);
  const auto bucket = std::make_shared<Bucket>(mask_of(mesh));
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto slot =
        distribute_parameter(parameters[index], mesh, layouts[index],
                             {.storage = mask_of(along), .is_offloaded = options.offload});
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
    // The global size, so that all ranks draw the same lines.
    bytes += parameter.tensor.numel() * parameter.tensor.element_size();
    join(bucket, distribute_parameter(parameter, mesh, layout_on(parameter.tensor, mesh)));
  }
  adopt_module(module, mesh);
}

}  // namespace tessera
