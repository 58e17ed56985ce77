#include <ATen/ATen.h>

#include <tessera/dtensor/torch_hooks/interception.h>

// LibTorch builds these ops from an in-place scatter into plain zeros, which would all-gather the
// operands. Here the scatter makes a new tensor, which is sharded as its indices are.
namespace tessera::detail {
namespace {

/// The gradient of `max`, `topk`, `sort` and their kin.
Tensors selection_gradient(const OpCall& call) {
  const auto sizes = call.integers("sizes");
  const int64_t dim = call["dim"].toInt();
  const auto with_dim = [&](const char* name) {
    return call.flag("keepdim") || sizes.empty() ? call.tensor(name)
                                                 : call.tensor(name).unsqueeze(dim);
  };
  return {broadcast_zero(sizes, call.tensor("grad"))
              .scatter(dim, with_dim("indices"), with_dim("grad"))};
}

/// The gradient of `cummax` and `cummin`.
Tensors running_selection_gradient(const OpCall& call) {
  const auto gradient = call.tensor("grad");
  return {broadcast_zero(gradient.sizes(), gradient)
              .scatter_add(call["dim"].toInt(), call.tensor("indices"), gradient)};
}

Tensors one_hot_rows(const OpCall& call) {
  const auto classes = call.tensor();
  // LibTorch's own kernel refuses these, or has nothing to scatter.
  if (classes.scalar_type() != at::kLong || classes.numel() == 0) {
    return {};
  }
  const int64_t given = call["num_classes"].toInt();
  auto sizes = classes.sizes().vec();
  sizes.push_back(given == -1 ? classes.max().item<int64_t>() + 1 : given);
  return {broadcast_zero(sizes, classes).scatter(-1, classes.unsqueeze(-1), 1)};
}

}  // namespace

void intercept_scatters() {
  intercept("value_selecting_reduction_backward", selection_gradient);
  intercept("cummaxmin_backward", running_selection_gradient);
  intercept("one_hot", one_hot_rows);
}

}  // namespace tessera::detail
