#include <torch/csrc/autograd/engine.h>

#include <tessera/dtensor/torch_hooks/saved_tensors.h>

namespace tessera::detail {
namespace {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

thread_local SavedTensorHooks::Pack current_pack;

class Packed final : public torch::autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { unpack_ = current_pack(tensor); }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  SavedTensorHooks::Unpack unpack_;
};

/// LibTorch asks its engine for these hooks, and only Python's engine has any.
struct HookedEngine final : torch::autograd::Engine {
  static Engine& get() {
    static auto* const engine = new HookedEngine;
    return *engine;
  }

  // Delegates to the base engine, since only the first engine to run gets threads for the GPUs.
  variable_list execute(const edge_list& roots, const variable_list& inputs, bool keep_graph,
                        bool create_graph, bool accumulate_grad,
                        const edge_list& outputs) override {
    return get_base_engine().execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                     outputs);
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current_pack ? std::make_unique<Packed>() : nullptr;
  }
};

}  // namespace

SavedTensorHooks::SavedTensorHooks(Pack pack) : scope_(current_pack, std::move(pack)) {
  torch::autograd::set_default_engine_stub(HookedEngine::get);
}

}  // namespace tessera::detail
