#include <ATen/ATen.h>

#include <tessera/dtensor/rules/indices.h>
#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {

Labels index_labels(int64_t ndim) {
  auto labels = label_dims(ndim);
  for (auto& label : labels) {
    label.id += kIndexLabel;
  }
  return labels;
}

std::vector<Operand> listed_indices(const OpCall& call) {
  auto lists = operands_of(call);
  std::erase_if(lists, [](const Operand& operand) { return operand.element < 0; });
  return lists;
}

at::Tensor local_positions(const at::Tensor& global, const Intervals& held, int64_t size) {
  // On a GPU the lookup below asserts by itself, without stalling the host.
  if (global.is_cpu() && global.numel() > 0) {
    const auto [lowest, highest] = at::aminmax(global);
    const auto worst = (lowest.item<int64_t>() < 0 ? lowest : highest).item<int64_t>();
    TORCH_CHECK_INDEX(worst >= 0 && worst < size, "index ", worst, " is out of range for size ",
                      size);
  }
  auto table = at::full({size}, -1, global.options().dtype(at::kLong));
  int64_t stored = 0;
  for (const auto& interval : held) {
    auto part = table.slice(0, interval.begin, interval.end);
    at::arange_out(part, stored, stored + interval.length(), 1);
    stored += interval.length();
  }
  return table.index_select(0, global.flatten()).view(global.sizes());
}

at::Tensor local_positions(const OpCall& local, std::string_view name, int64_t dim,
                           const at::Tensor& global) {
  return local_positions(global, held_region(local, name)[dim], global_sizes(local, name)[dim]);
}

void run_unless_empty(OpCall& local) {
  if (const auto self = local.tensor(); self.numel() == 0) {
    local.finish({local.schema().is_mutable() ? self : self.clone()});
  } else {
    local.run();
  }
}

}  // namespace tessera::detail
