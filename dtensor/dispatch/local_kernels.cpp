#include <tessera/dtensor/dispatch/local_kernels.h>
#include <tessera/runtime/kernels/table.h>

namespace tessera::detail {
namespace {

ProductArguments product_arguments(const OpCall& call) {
  if (!call.has("mat1")) {
    return {.left = call.tensor(), .right = call.tensor("mat2")};
  }
  return {call.tensor("mat1"), call.tensor("mat2"), call.tensor(), call["beta"].toScalar(),
          call["alpha"].toScalar()};
}

/// Operands that are not alike are left to LibTorch, which words the error.
bool are_all(const ProductArguments& product, at::ScalarType dtype, c10::DeviceType device,
             int64_t ndim) {
  const auto is_alike = [&](const at::Tensor& operand) {
    return operand.scalar_type() == dtype && operand.device().type() == device;
  };
  return is_alike(product.left) && is_alike(product.right) &&
         (!product.addend.defined() || is_alike(product.addend)) && product.left.dim() == ndim &&
         product.right.dim() == ndim;
}

Rule::Kernel choose_product(const OpCall& call, int64_t ndim) {
  const auto global = product_arguments(call);
  const auto dtype = global.left.scalar_type();
  const auto device = global.left.device();
  auto* const kernel = are_all(global, dtype, device.type(), ndim)
                           ? kernel_table().product.find(device, global)
                           : nullptr;
  if (kernel == nullptr) {
    return nullptr;
  }
  return [=](OpCall& local) {
    // A rule's own code may have replaced the arguments since the kernel was chosen.
    if (const auto shards = product_arguments(local); are_all(shards, dtype, device.type(), ndim)) {
      local.finish({kernel(shards)});
    } else {
      local.run();
    }
  };
}

void attend_locally(OpCall& call) {
  const AttentionArguments shards{.query = call.tensor("query"),
                                  .key = call.tensor("key"),
                                  .value = call.tensor("value"),
                                  .mask = call.tensor("attn_mask"),
                                  .scale = call["scale"].toOptional<double>(),
                                  .is_causal = call.flag("is_causal"),
                                  .gradient = call.tensor("grad_out"),
                                  .output = call.tensor("out"),
                                  .logsumexp = call.tensor("logsumexp")};
  auto* const kernel = call["dropout_p"].toDouble() == 0
                           ? kernel_table().attention.find(shards.query.device(), shards)
                           : nullptr;
  if (kernel != nullptr) {
    call.finish(kernel(shards));
  } else {
    call.run();
  }
}

}  // namespace

Rule::Kernel choose_local_kernel(const OpEntry& entry, const OpCall& call) {
  if (entry.name == "mm" || entry.name == "addmm" || entry.name == "bmm") {
    return choose_product(call, entry.name == "bmm" ? 3 : 2);
  }
  if (entry.name == "_scaled_dot_product_flash_attention_for_cpu" ||
      entry.name == "_scaled_dot_product_flash_attention_for_cpu_backward") {
    return attend_locally;
  }
  return nullptr;
}

}  // namespace tessera::detail
