#pragma once

#include <filesystem>
#include <map>

#include <tessera/dtensor/device_mesh.h>
#include <tessera/plans/module.h>

namespace tessera {

namespace detail::pt2 {
class Interpreter;
}

/// A model from Python, as `torch.export.save` wrote it. Its modules, parameters and buffers have
/// their original names, and hooks run wherever Python called a module. A tied parameter is listed
/// once, by its first name.
///
/// It computes what was exported, in the mode that it was exported in. `eval()` also turns off any
/// dropout, and makes batch norms use their running statistics.
class ExportedModuleImpl : public torch::nn::Module {
 public:
  explicit ExportedModuleImpl(const std::filesystem::path& file);

  /// The first tensor of the result, from the tensors of `input_names()` in their order. Sizes that
  /// the export does not allow are an error.
  template <std::convertible_to<at::Tensor>... Inputs>
  at::Tensor forward(const Inputs&... inputs) {
    return outputs({inputs...}).at(0);
  }
  at::Tensor forward(const Tensors& inputs) { return outputs(inputs).at(0); }
  /// All tensors of the result, in the order in which Python flattens it.
  Tensors outputs(const Tensors& inputs);

  std::vector<std::string> input_names() const;
  /// Ones, in the shapes and dtypes that the model was exported with. They suit `infer_plan`.
  Tensors example_inputs() const;
  /// The outermost members of lists that have parameters, for `fully_shard` and `Recompute`.
  std::vector<std::shared_ptr<Module>> blocks() const;
  /// For each key of Python's `state_dict()`, the name that its tensor has here.
  std::map<std::string, std::string> state_dict_keys() const;

  /// For the library's own use.
  const detail::pt2::Interpreter& interpreter() const { return *interpreter_; }

 private:
  explicit ExportedModuleImpl(std::shared_ptr<detail::pt2::Interpreter> interpreter);

  std::shared_ptr<detail::pt2::Interpreter> interpreter_;
};

TESSERA_MODULE(ExportedModule);

/// Reads a .pt2 file, which need not be trusted: nothing in it is unpickled, and it may call only
/// ATen's ops on tensors. docs/exported.md has the limits.
ExportedModule load_exported(const std::filesystem::path& file);
/// The same under a DeferredInit on `mesh`: a large parameter is read when it is first used, and
/// then only the part that a plan or `fully_shard` has given this rank. Leave the file as it is
/// until then.
ExportedModule load_exported(const std::filesystem::path& file, const DeviceMesh& mesh);

/// Writes a safetensors file that the Python model's `load_state_dict` takes. Rank 0 writes,
/// holding one tensor at a time, and a failure leaves any earlier file as it was. Every rank must
/// call it.
void save_weights(const ExportedModuleImpl& model, const World& world,
                  const std::filesystem::path& file);

}  // namespace tessera
