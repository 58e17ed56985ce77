#include <tessera/dtensor/dispatch/interception.h>
#include <tessera/dtensor/support/library.h>
#include <tessera/dtensor/tensor/state.h>

namespace tessera::detail {
namespace {

class InterceptingKernel final : public c10::OperatorKernel {
 public:
  explicit InterceptingKernel(Interceptor interceptor) : interceptor_(std::move(interceptor)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    using Key = c10::DispatchKey;
    if (keys.has(kDispatchKey)) {
      const size_t count = op.schema().arguments().size();
      auto own = torch::jit::last(*stack, count).vec();
      if (auto result = interceptor_(op, BoundCall(op, own)); result.defined()) {
        torch::jit::drop(*stack, count);
        stack->emplace_back(std::move(result));
        return;
      }
    }
    op.callBoxedForDispatchKey(
        op.hasKernelForDispatchKey(Key::Autograd) ? Key::Autograd : Key::CompositeImplicitAutograd,
        *stack);
  }

 private:
  Interceptor interceptor_;
};

}  // namespace

void intercept(const char* name, const Interceptor& interceptor) {
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    lasting_library(torch::Library::IMPL, "aten", key)
        .impl(name, torch::CppFunction::makeFromBoxedFunctor(
                        std::make_unique<InterceptingKernel>(interceptor)));
  }
}

}  // namespace tessera::detail
