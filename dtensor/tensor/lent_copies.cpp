#include <list>

#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/lent_copies.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

struct LentCopy {
  at::Tensor& memory() const { return view->owner().local; }
  at::Tensor changed_elements() const {
    return ~at::isclose(memory(), values, 0, 0, /*equal_nan=*/true);
  }

  /// Uses the version counter if there is one, since every rank must see a write, even one that
  /// left its own elements unchanged.
  bool was_written() const {
    return version.enabled() ? version.current_version() != seen_version
                             : changed_elements().any().item<bool>();
  }

  bool is_returned() const { return part.expired() && memory().storage().use_count() <= holders; }

  StatePtr view;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> part;
  /// The holders of the memory, other than `part` and its views.
  size_t holders;
  c10::VariableVersion version;
  uint32_t seen_version;
  /// The copy's values when its writes were last collected.
  at::Tensor values;
};

std::recursive_mutex lent_mutex;
thread_local bool is_collecting = false;

/// The list is global because a copy holds its root, so a root that held its copies would form a
/// cycle. It is never destroyed, so that it outlives every tensor.
std::list<LentCopy>& lent_copies() {
  static auto* const copies = new std::list<LentCopy>;
  return *copies;
}

void pass_on(LentCopy& lent) {
  auto& copy = lent.view->owner();
  // The original may have changed too, so only the elements that were written here count.
  if (is_stale(copy)) {
    const auto changed = lent.changed_elements();
    const auto written = copy.local.clone();
    bring_up_to_date(copy);
    copy.local.copy_(at::where(changed, written, copy.local));
  }
  note_write(copy);
  lent.values = copy.local.clone();
  lent.seen_version = lent.version.enabled() ? lent.version.current_version() : 0;
}

/// Forgets the copies that nobody can write to any more, and those that nobody can read.
void sweep() {
  for (const auto& lent : lent_copies()) {
    lent.view->root().has_lent_copy = false;
  }
  lent_copies().remove_if([](const LentCopy& lent) {
    const bool is_unseen = lent.view->root().family.use_count() == 1;
    return lent.is_returned() && (is_unseen || !lent.was_written());
  });
  for (const auto& lent : lent_copies()) {
    lent.view->root().has_lent_copy = true;
  }
}

}  // namespace

void lend_copy(TensorState& view, const at::Tensor& part) {
  const std::scoped_lock lock(lent_mutex);
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto& version = part.unsafeGetTensorImpl()->version_counter();
  lent_copies().push_back({view.retained(), decltype(LentCopy::part)(part.getIntrusivePtr()),
                           part.storage().use_count() - 1, version,
                           part.is_inference() ? 0 : version.current_version(),
                           view.owner().local.clone()});
  sweep();
}

bool has_writes_to_collect(TensorState& root) {
  const std::scoped_lock lock(lent_mutex);
  return !is_collecting && std::ranges::any_of(lent_copies(), [&](const LentCopy& lent) {
    return &lent.view->root() == &root && lent.was_written();
  });
}

void collect_writes(TensorState& root) {
  const std::scoped_lock lock(lent_mutex);
  if (is_collecting) {
    return;
  }
  const ScopedValue collecting(is_collecting, true);
  const at::AutoDispatchBelowADInplaceOrView guard;
  for (auto& lent : lent_copies()) {
    if (&lent.view->root() == &root && lent.was_written()) {
      pass_on(lent);
    }
  }
  sweep();
}

}  // namespace tessera::detail
