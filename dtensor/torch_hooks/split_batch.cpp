#include <tessera/dtensor/torch_hooks/interception.h>
#include <tessera/dtensor/torch_hooks/split_batch.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {

void refuse_batch_norm(std::string_view user) {
  fail(
      "Pipeline: {} is a batch norm that would take its statistics from a part of the batch. Use "
      "one pipeline with one micro-batch, put the norm in eval mode, or use a layer or group norm.",
      user);
}

void intercept_batch_norms() {
  intercept("batch_norm", [](const BoundCall& call) {
    const auto* input = state_of(call.tensor("input"));
    // Weight standardisation normalises a parameter with this op.
    if (is_batch_split && call.flag("training") && input != nullptr &&
        !input->spec->marks.is_weight) {
      refuse_batch_norm("an op of the model");
    }
    return Tensors{};
  });
  // LibTorch builds instance norm from batch norm. Without running statistics it treats each sample
  // separately, so a split batch is allowed.
  intercept("instance_norm", [](const BoundCall& call) {
    if (!is_batch_split || call.has("running_mean")) {
      return Tensors{};
    }
    const ScopedValue whole(is_batch_split, false);
    auto arguments = call.arguments();
    return BoundCall(call.op(), arguments).run();
  });
}

}  // namespace tessera::detail
