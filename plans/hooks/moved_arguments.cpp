#include <ranges>

#include <tessera/plans/hooks/moved_arguments.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

struct PinnedAxes {
  AxisMask axes = 0;
};

bool are_aliases(const at::Tensor& left, const at::Tensor& right) {
  return left.defined() && right.defined() && left.has_storage() && right.has_storage() &&
         left.is_alias_of(right);
}

}  // namespace

AxisMask pinned_axes(const at::Tensor& tensor) {
  const auto* pinned = state_of(tensor)->attachments.find<PinnedAxes>();
  return pinned != nullptr ? pinned->axes : 0;
}

void set_pinned_axes(const at::Tensor& tensor, AxisMask axes) {
  state_of(tensor)->attachments.get<PinnedAxes>().axes = axes;
}

MovedArguments::MovedArguments(const std::vector<ForwardHook>& hooks, Tensors& arguments)
    : arguments_(arguments) {
  run(hooks, arguments);
}

void MovedArguments::run(const std::vector<ForwardHook>& hooks, Tensors& values) {
  const ScopedValue<MovedArguments*> scope(in_hook, this);
  for (const auto& hook : hooks) {
    hook(values);
  }
}

void MovedArguments::finish(const std::vector<ForwardHook>& hooks, Tensors& results) {
  for (const auto& loan : std::views::reverse(loans_)) {
    loan.pass_on(loan.was_written());
    // The module has returned its argument or a view of it, which the caller may go on to write.
    for (auto& result : results) {
      if (are_aliases(result, loan.moved)) {
        auto view = as_moved_view(loan.original, loan.moved, pinned_axes(loan.moved), "plan");
        result = result.is_same(loan.moved) ? std::move(view) : result;
      }
    }
  }
  has_returned_ = true;
  run(hooks, results);
}

bool MovedArguments::needs_view(const at::Tensor& tensor) {
  if (may_copy || in_hook == nullptr) {
    return !may_copy;
  }
  const auto aliases = std::ranges::count_if(in_hook->arguments_, [&](const at::Tensor& argument) {
    return are_aliases(argument, tensor);
  });
  return aliases > (in_hook->has_returned_ ? 0 : 1);
}

void MovedArguments::note(const at::Tensor& original, const at::Tensor& moved) {
  if (in_hook != nullptr && !in_hook->has_returned_) {
    in_hook->loans_.emplace_back(original, moved);
  }
}

}  // namespace tessera::detail
