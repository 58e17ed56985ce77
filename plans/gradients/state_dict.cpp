#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/plans/state_dict.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

StateDict state_dict(const torch::nn::Module& module) {
  StateDict state;
  for (const auto& [name, tensor] : detail::distinct_parameters(module)) {
    state[name] = tensor;
  }
  for (const auto& buffer : module.named_buffers()) {
    if (buffer->defined()) {
      state[buffer.key()] = *buffer;
    }
  }
  return state;
}

StateDict full_state_dict(const torch::nn::Module& module) {
  const at::NoGradGuard no_grad;
  auto state = state_dict(module);
  for (auto& [name, tensor] : state) {
    tensor = is_distributed_tensor(tensor) ? full_tensor(tensor) : tensor.clone();
  }
  return state;
}

void load_full_state_dict(torch::nn::Module& module, const StateDict& state) {
  const at::NoGradGuard no_grad;
  const auto own = state_dict(module);
  detail::check_shapes(detail::shapes_of(own), detail::shapes_of(state), "load_full_state_dict");
  const detail::ScopedValue<std::string_view> op(detail::Recording::op, "load_full_state_dict");
  std::map<uint64_t, DeviceMesh> meshes;
  for (const auto& [name, tensor] : own) {
    if (const auto* placed = detail::state_of(tensor);
        placed != nullptr && !is_distributed_tensor(state.at(name))) {
      const detail::ScopedValue<std::string_view> where(detail::Recording::module, name);
      detail::claim_plain(placed->spec->mesh, state.at(name));
      meshes.try_emplace(placed->spec->grid().id, placed->spec->mesh);
    }
  }
  for (const auto& [id, mesh] : meshes) {
    detail::settle_now(mesh);
  }
  for (const auto& [name, tensor] : own) {
    const auto whole = full_tensor(state.at(name));
    detail::overwrite(
        tensor, [&](const detail::Region& region) { return detail::piece_of(whole, region); });
  }
}

detail::Shapes detail::shapes_of(const StateDict& state) {
  Shapes shapes;
  for (const auto& [name, tensor] : state) {
    shapes[name] = tensor.sizes().vec();
  }
  return shapes;
}

void detail::check_shapes(const Shapes& expected, const Shapes& found, std::string_view source) {
  constexpr size_t kMostListed = 12;
  std::vector<std::string> faults;
  for (const auto& [name, shape] : expected) {
    if (const auto other = found.find(name); other == found.end()) {
      faults.push_back(fmt::format("{} is missing", name));
    } else if (other->second != shape) {
      faults.push_back(fmt::format("{} has shape {}, not {}", name, other->second, shape));
    }
  }
  for (const auto& [name, shape] : found) {
    if (!expected.contains(name)) {
      faults.push_back(fmt::format("{} is surplus", name));
    }
  }
  if (const size_t count = faults.size(); count > kMostListed) {
    faults.resize(kMostListed);
    faults.push_back(fmt::format("and {} more", count - kMostListed));
  }
  TESSERA_CHECK(faults.empty(), "{}: the tensors do not fit the model:\n  {}", source,
                fmt::join(faults, "\n  "));
}

}  // namespace tessera
