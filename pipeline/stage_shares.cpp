#include <tessera/pipeline/stage_shares.h>
#include <tessera/runtime/support/weak_tensor_map.h>

namespace tessera::detail {
namespace {

WeakTensorMap<StageShare>& stage_shares() {
  static auto* const shares = new WeakTensorMap<StageShare>;
  return *shares;
}

thread_local std::weak_ptr<World> world_of_empty_stage;

}  // namespace

void set_stage_share(const at::Tensor& parameter, StageShare share) {
  stage_shares().set(parameter, std::move(share));
}

std::optional<StageShare> stage_share_of(const at::Tensor& parameter) {
  return stage_shares().find(parameter);
}

std::shared_ptr<World> expect_empty_stage(const World& world) {
  auto kept = std::make_shared<World>(world);
  world_of_empty_stage = kept;
  return kept;
}

std::optional<World> world_of_stages(const Tensors& parameters) {
  if (const auto world = world_of_empty_stage.lock(); world && parameters.empty()) {
    return *world;
  }
  for (const auto& parameter : parameters) {
    if (const auto share = stage_share_of(parameter); share && share->is_in_model) {
      return share->world;
    }
  }
  return std::nullopt;
}

}  // namespace tessera::detail
