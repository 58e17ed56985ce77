#include <map>

#include <ATen/ATen.h>

#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/torch_hooks/interception.h>
#include <tessera/dtensor/torch_hooks/kernels.h>
#include <tessera/dtensor/torch_hooks/without_cudnn.h>
#include <tessera/runtime/support/library.h>

namespace tessera::detail {
namespace {

using Interceptors = std::vector<Interceptor>;

/// Never destroyed, so that it outlives every tensor.
std::map<std::string, Interceptors>& interceptors_by_op() {
  static auto* const table = new std::map<std::string, Interceptors>;
  return *table;
}

class InterceptingKernel final : public c10::OperatorKernel {
 public:
  InterceptingKernel(const Interceptors& interceptors, c10::SafeKernelFunction replaced,
                     bool avoids_cudnn)
      : interceptors_(interceptors), replaced_(std::move(replaced)), avoids_cudnn_(avoids_cudnn) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (!keys.has(kDispatchKey)) {
      replaced_.callBoxed(op, keys, stack);
    } else if (!run_interceptors(op, *stack)) {
      // Only a composite op can choose cuDNN.
      avoids_cudnn_&& op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)
          ? decompose_without_cudnn(op, stack)
          : replaced_.callBoxed(op, keys, stack);
    }
  }

 private:
  bool run_interceptors(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
    const size_t count = op.schema().arguments().size();
    auto arguments = torch::jit::last(stack, count).vec();
    for (const auto& interceptor : interceptors_) {
      if (const auto results = interceptor(BoundCall(op, arguments)); !results.empty()) {
        torch::jit::drop(stack, count);
        stack.insert(stack.end(), results.begin(), results.end());
        return true;
      }
    }
    return false;
  }

  const Interceptors& interceptors_;
  /// What LibTorch ran before, and still runs for plain tensors.
  c10::SafeKernelFunction replaced_;
  bool avoids_cudnn_;
};

void replace_autograd_kernels(const std::string& name, bool avoids_cudnn) {
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    auto kernel = std::make_unique<InterceptingKernel>(
        interceptors_by_op().at(name),
        find_op("aten::" + name).getComputedKernelForDispatchKey(key), avoids_cudnn);
    lasting_library(torch::Library::IMPL, "aten", key)
        .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

}  // namespace

void intercept(const std::string& name, Interceptor interceptor) {
  interceptors_by_op()[name].push_back(std::move(interceptor));
}

void intercept_first(const std::string& name, Interceptor interceptor) {
  install();
  auto& interceptors = interceptors_by_op()[name];
  interceptors.insert(interceptors.begin(), std::move(interceptor));
  if (interceptors.size() == 1) {
    replace_autograd_kernels(name, /*avoids_cudnn=*/false);
  }
}

at::Tensor broadcast_zero(at::IntArrayRef sizes, const at::Tensor& like) {
  return at::zeros({}, like.options()).expand(sizes);
}

bool is_on_one_grid(const OpCall& call, const Spec& leader) {
  return leader.grid().has_this_rank() &&
         std::ranges::all_of(operands_of(call), [&](const Operand& operand) {
           const auto* state = state_of(operand.tensor);
           return state == nullptr || state->spec->grid().id == leader.grid().id;
         });
}

void install_interceptors() {
  intercept_bags();
  intercept_batch_norms();
  intercept_cut_gradients();
  intercept_masks();
  intercept_recurrences();
  intercept_scatters();
  intercept_sharded_sequences();
  for (const auto& [name, interceptors] : interceptors_by_op()) {
    replace_autograd_kernels(name, /*avoids_cudnn=*/true);
  }
}

}  // namespace tessera::detail
