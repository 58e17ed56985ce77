#include <ATen/autocast_mode.h>

#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/plans/gradients/shared_memory.h>
#include <tessera/plans/hooks.h>
#include <tessera/plans/hooks/module_names.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

std::mutex slots_mutex;

auto& slots() {
  static auto* const table = new std::unordered_map<const void*, std::weak_ptr<ParameterSlot>>;
  return *table;
}

std::shared_ptr<ParameterSlot> make_slot(const at::Tensor& parameter) {
  const std::shared_ptr<ParameterSlot> slot(
      new ParameterSlot{decltype(ParameterSlot::parameter)(parameter.getIntrusivePtr())},
      [key = parameter.unsafeGetTensorImpl()](const ParameterSlot* dying) {
        {
          const std::scoped_lock lock(slots_mutex);
          slots().erase(key);
        }
        delete dying;
      });
  install_gradient_hooks(parameter, slot);
  const std::scoped_lock lock(slots_mutex);
  slots()[parameter.unsafeGetTensorImpl()] = slot;
  return slot;
}

at::Tensor placed_on_device(const at::Tensor& tensor, const SpecPtr& spec) {
  const auto state = state_of(moved_to(tensor, spec))->retained();
  const auto device = spec->mesh.world().device();
  if (!spec->marks.is_offloaded) {
    state->local = state->local.to(device);
  } else if (device.is_cuda() && !state->initializer) {
    state->local = state->local.pin_memory();
  }
  return wrap(state);
}

}  // namespace

std::shared_ptr<ParameterSlot> slot_of(const at::Tensor& parameter) {
  const std::scoped_lock lock(slots_mutex);
  const auto found = slots().find(parameter.unsafeGetTensorImpl());
  return found == slots().end() ? nullptr : found->second.lock();
}

void check_module(const torch::nn::Module& root, const DeviceMesh& mesh, std::string_view operation,
                  const std::string& description) {
  const ScopedValue<std::string_view> op(Recording::op, operation);
  const auto& grid = grid_of(mesh);
  auto& ranks = *grid.line(grid.all_axes()).group;
  auto tensors = distinct_parameters(root);
  std::vector<NamedParameter> buffers;
  for (const auto& buffer : root.named_buffers()) {
    buffers.push_back({buffer.key(), *buffer});
  }
  refuse_shared_memory(tensors, buffers, operation);
  tensors.insert(tensors.end(), buffers.begin(), buffers.end());
  uint64_t structure = mix_bytes(MeshState::of(mesh).hash, description);
  for (const auto& [name, tensor] : tensors) {
    const auto* state = state_of(tensor);
    TESSERA_CHECK(state == nullptr || state->initializer || state->spec->grid().id == grid.id,
                  "{}: {} is on {}, which is not from the same mesh as {}. Slice one mesh for all.",
                  operation, name, state->spec->mesh.to_string(), mesh.to_string());
    structure = mix_all(mix_bytes(structure, name), tensor.sizes());
  }
  const auto different = ranks.dissenters(structure);
  TESSERA_CHECK(different.empty(),
                "{}: the plan, the mesh or the module's shapes on {} differ from those on rank {}.",
                operation, name_ranks(different), ranks.ranks()[0]);
  for (const auto& [name, tensor] : tensors) {
    if (state_of(tensor) == nullptr) {
      check_replicated(
          tensor, ranks, fmt::format("{}: {}", operation, name),
          "Build the module after World::from_environment, with one seed on all ranks.");
    }
  }
}

std::shared_ptr<ParameterSlot> distribute_parameter(const NamedParameter& parameter,
                                                    const DeviceMesh& mesh, const Layout& layout,
                                                    Marks marks) {
  install();
  const auto& tensor = parameter.tensor;
  marks.is_weight = true;
  const auto spec = make_spec(mesh, layout, marks);
  const auto placed = placed_on_device(tensor, spec);
  state_of(placed)->awaits_input_check = std::make_shared<bool>(true);
  state_of(placed)->parameter = std::make_shared<ParameterRecord>(parameter.name, spec);
  if (auto* earlier = state_of(tensor)) {
    state_of(placed)->parameter->boundary = earlier->boundary();
  }
  tensor.set_data(placed);
  if (tensor.grad().defined()) {
    tensor.mutable_grad() = placed_on_device(tensor.grad(), spec);
  }
  // Autocast's cache would otherwise keep returning casts of the parameter's old data.
  at::autocast::clear_cache();
  auto slot = slot_of(tensor);
  slot = slot ? slot : make_slot(tensor);
  slot->sync = gradient_sync_of(mesh.world());
  slot->identity = mix_bytes(slot->identity, parameter.name);
  return slot;
}

void share_updates(const torch::nn::Module& root) {
  // The update of fewer elements stays in the caches, and takes less time than another collective.
  constexpr int64_t kFewestElements = 1 << 20;
  std::vector<std::pair<TensorState*, AxisMask>> replicated;
  int64_t elements = 0;
  for (const auto& [name, tensor] : distinct_parameters(root)) {
    const auto slot = slot_of(tensor);
    auto* state = state_of(tensor);
    if (!slot || !slot->bucket || state == nullptr || !state->parameter || !tensor.is_cpu() ||
        !tensor.requires_grad() || tensor.dim() == 0 || !tensor.is_contiguous() ||
        state->spec->marks.storage != 0) {
      continue;
    }
    const auto& grid = state->spec->grid();
    if (grid.has_this_rank() && grid.line(slot->bucket->axes).group->size() > 1 &&
        grid.line(grid.all_axes()).group->backend_name(at::kCPU) == "shm") {
      replicated.emplace_back(state, slot->bucket->axes);
      elements += tensor.numel();
    }
  }
  if (elements < kFewestElements) {
    return;
  }
  for (const auto& [state, axes] : replicated) {
    const auto& whole = *state->spec;
    const auto rows =
        place(whole.layout, submesh(whole.mesh, axes).flatten(), {Shard(0)}, "replicate");
    state->parameter->updated_part = make_spec(whole.mesh, rows, whole.marks);
  }
}

void distribute_buffer(const at::Tensor& buffer, const DeviceMesh& mesh, const Layout& layout) {
  install();
  buffer.set_data(placed_on_device(buffer, make_spec(mesh, layout)));
}

void adopt_module(const torch::nn::Module& root, const DeviceMesh& mesh) {
  name_modules(root);
  for (const auto& parameter : distinct_parameters(root)) {
    if (!slot_of(parameter.tensor)) {
      const auto spec = spec_on(parameter.tensor, mesh);
      const bool is_whole = spec->layout.is_replicated();
      distribute_parameter(parameter, is_whole ? mesh : spec->mesh,
                           is_whole ? replicated_layout(mesh, spec->layout.sizes) : spec->layout);
    } else if (const auto* state = state_of(parameter.tensor);
               state != nullptr && state->parameter) {
      state->parameter->name = parameter.name;
    }
  }
  for (const auto& buffer : root.buffers()) {
    if (buffer.defined() && buffer.device() != mesh.world().device()) {
      buffer.set_data(buffer.to(mesh.world().device()));
    }
  }
}

}  // namespace tessera::detail
