#include <tessera/dtensor/rules/operands.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

const Layout& layout_of(const OpCall& call, std::string_view name) {
  const auto& bound = BoundCall::of(call);
  return bound.layouts[bound.operand_index(name)];
}

}  // namespace

size_t BoundCall::operand_index(std::string_view name) const {
  const size_t wanted = &(*this)[name] - stack_.data();
  size_t before = 0;
  for_each_placed_operand(stack_, [&](const at::Tensor&, size_t argument, int64_t) {
    before += argument < wanted ? 1 : 0;
  });
  return before;
}

std::vector<Operand> operands_of(const OpCall& call) {
  std::vector<Operand> found;
  for_each_placed_operand(BoundCall::of(call).arguments(),
                          [&](const at::Tensor& tensor, size_t argument, int64_t element) {
                            found.push_back({argument, element, tensor});
                          });
  return found;
}

void widen_arguments(OpCall& call) {
  for (const auto& argument : call.schema().arguments()) {
    if (const auto& name = argument.name(); call.has(name) && call[name].isTensor()) {
      call.set(name, widened(call.tensor(name)));
    }
  }
}

bool keeps_together(const OpCall& call, std::string_view name, int64_t dim, int64_t unit) {
  return std::ranges::all_of(layout_of(call, name).cuts_of(dim), [&](const auto& owners) {
    return owners.factor(owners.size() / unit, unit).has_value();
  });
}

const Sizes& global_sizes(const OpCall& call, std::string_view name) {
  return layout_of(call, name).sizes;
}

const Region& held_region(const OpCall& call, std::string_view name) {
  const auto& bound = BoundCall::of(call);
  return bound.regions[bound.operand_index(name)];
}

const Region& held_result(const OpCall& call) {
  return BoundCall::of(call).regions.back();
}

}  // namespace tessera::detail
