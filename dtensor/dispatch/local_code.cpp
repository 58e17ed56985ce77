#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <tessera/dtensor/dispatch/local_code.h>
#include <tessera/dtensor/tensor/access.h>

namespace tessera::detail {
namespace {

using torch::autograd::variable_list;

struct EnterLocalCode final : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& gradients) override {
    pass_in_local_code = torch::autograd::get_current_graph_task_id();
    return gradients;
  }
};

}  // namespace

void mark_as_local_code(torch::autograd::Node& node) {
  node.add_pre_hook(std::make_unique<EnterLocalCode>());
  node.add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [](const variable_list& results, const variable_list& /*gradients*/) {
        pass_in_local_code.reset();
        return results;
      }));
}

bool run_as_local_code(const OpEntry& entry, Stack& stack) {
  if (!is_in_local_code &&
      (!pass_in_local_code || pass_in_local_code != torch::autograd::get_current_graph_task_id())) {
    return false;
  }
  bool has_part = false;
  bool writes_distributed = false;
  for_each_placed_operand(stack, [&](const at::Tensor& tensor, size_t argument, int64_t) {
    const auto* alias = entry.op.schema().arguments()[argument].alias_info();
    const bool is_plain = state_of(tensor) == nullptr;
    has_part |= is_plain && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    writes_distributed |= !is_plain && alias != nullptr && alias->isWrite();
  });
  if (!has_part || writes_distributed || !has_distributed_operand(stack)) {
    return false;
  }
  transform_operands(stack, [](size_t /*index*/, const at::Tensor& tensor) {
    const auto* state = state_of(tensor);
    if (state == nullptr) {
      return tensor;
    }
    const auto& mesh = state->spec->mesh;
    return shard_under(tensor, *make_spec(mesh, replicated_layout(mesh, tensor.sizes())));
  });
  entry.op.callBoxed(&stack);
  return true;
}

}  // namespace tessera::detail
