#include <tessera/dtensor/deferred_init.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/models/exported.h>
#include <tessera/models/exported/module_tree.h>
#include <tessera/plans/lora.h>
#include <tessera/plans/state_dict.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/io/safetensors.h>
#include <tessera/runtime/support/error.h>

namespace tessera {
namespace {

namespace pt2 = detail::pt2;

void collect_blocks(const torch::nn::Module& module,
                    std::vector<std::shared_ptr<torch::nn::Module>>& blocks) {
  for (const auto& child : module.named_children()) {
    if (!std::ranges::all_of(child.key(),
                             [](char letter) { return letter >= '0' && letter <= '9'; })) {
      collect_blocks(*child.value(), blocks);
    } else if (!child.value()->parameters().empty()) {
      blocks.push_back(child.value());
    }
  }
}

}  // namespace

ExportedModuleImpl::ExportedModuleImpl(const std::filesystem::path& file)
    : ExportedModuleImpl(std::make_shared<pt2::Interpreter>(file)) {}

ExportedModuleImpl::ExportedModuleImpl(std::shared_ptr<pt2::Interpreter> interpreter)
    : Module(interpreter->program.modules[0].type), interpreter_(std::move(interpreter)) {
  pt2::build_module_tree(*interpreter_, *this);
}

Tensors ExportedModuleImpl::outputs(const Tensors& inputs) {
  return interpreter_->run(inputs, is_training());
}

std::vector<std::string> ExportedModuleImpl::input_names() const {
  std::vector<std::string> names;
  std::ranges::transform(interpreter_->program.inputs, std::back_inserter(names), &pt2::Port::name);
  return names;
}

Tensors ExportedModuleImpl::example_inputs() const {
  constexpr double kMostElements = 1 << 30;
  const auto weights = parameters();
  const auto device = weights.empty() ? at::Device(at::kCPU) : weights[0].device();
  Tensors examples;
  for (const auto& input : interpreter_->program.inputs) {
    std::vector<int64_t> sizes;
    double elements = 1;
    for (const auto& size : input.sizes) {
      elements *= static_cast<double>(sizes.emplace_back(size.example));
    }
    TESSERA_CHECK(elements <= kMostElements,
                  "{}: the example of {} has the shape {}, over the limit of {} elements.", name(),
                  input.name, sizes, kMostElements);
    examples.push_back(at::ones(sizes, at::dtype(input.dtype).device(device)));
  }
  return examples;
}

std::vector<std::shared_ptr<torch::nn::Module>> ExportedModuleImpl::blocks() const {
  std::vector<std::shared_ptr<Module>> blocks;
  collect_blocks(*this, blocks);
  return blocks;
}

std::map<std::string, std::string> ExportedModuleImpl::state_dict_keys() const {
  using Kind = pt2::ProgramTensor::Kind;
  std::map<std::string, std::string> keys;
  for (const auto& tensor : interpreter_->program.tensors) {
    for (const auto& name : tensor.names) {
      if (tensor.kind == Kind::Parameter || tensor.kind == Kind::Buffer) {
        keys[name] = tensor.names[0];
      }
    }
  }
  return keys;
}

ExportedModule load_exported(const std::filesystem::path& file) {
  return std::make_shared<ExportedModuleImpl>(file);
}

ExportedModule load_exported(const std::filesystem::path& file, const DeviceMesh& mesh) {
  const DeferredInit deferred(mesh);
  return load_exported(file);
}

void save_weights(const ExportedModuleImpl& model, const World& world,
                  const std::filesystem::path& file) {
  const at::NoGradGuard no_grad;
  const auto state = state_dict(model);
  const auto keys = model.state_dict_keys();
  TESSERA_CHECK(adapters_of(model).empty(),
                "save_weights: the model has adapters, which its Python class lacks.");
  std::vector<detail::SafetensorsWriter::Entry> entries;
  for (const auto& [key, name] : keys) {
    entries.push_back({key, state.at(name).scalar_type(), state.at(name).sizes().vec()});
  }
  const auto unfinished = std::filesystem::path(file) += ".unfinished";
  std::optional<detail::SafetensorsWriter> writer;
  // After a failed write, rank 0 still takes part in each gather, or the others would wait.
  std::string failure;
  const auto attempt = [&](const std::function<void()>& write) {
    failure = world.rank() == 0 && failure.empty() ? detail::failure_of(write) : failure;
  };
  attempt([&] { writer.emplace(unfinished, entries); });
  for (const auto& [key, name] : keys) {
    const auto whole = full_tensor(state.at(name));
    attempt([&] { writer.value().write(whole); });
  }
  detail::on_first_rank(world, "save weights", [&] {
    attempt([&] {
      writer.value().sync();
      rename(unfinished, file);
    });
    std::error_code ignored;
    remove(unfinished, ignored);
    TESSERA_CHECK(failure.empty(), "save_weights: {}", failure);
  });
}

}  // namespace tessera
