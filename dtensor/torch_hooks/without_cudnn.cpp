#include <mutex>

#include <ATen/Context.h>

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/torch_hooks/without_cudnn.h>

namespace tessera::detail {
namespace {

/// The setting is process-wide, so the last pause to end restores it.
class CudnnPause {
 public:
  CudnnPause() {
    const std::scoped_lock lock(mutex);
    if (pauses++ == 0) {
      was_enabled = at::globalContext().userEnabledCuDNN();
      at::globalContext().setUserEnabledCuDNN(false);
    }
  }

  ~CudnnPause() {
    const std::scoped_lock lock(mutex);
    if (--pauses == 0) {
      at::globalContext().setUserEnabledCuDNN(was_enabled);
    }
  }

 private:
  static inline std::mutex mutex;
  static inline int pauses = 0;
  static inline bool was_enabled = false;
};

}  // namespace

void decompose_without_cudnn(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<CudnnPause> pause;
  if (has_distributed_operand(*stack)) {
    pause.emplace();
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

}  // namespace tessera::detail
