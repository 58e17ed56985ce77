#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/random.h>
#include <tessera/plans/autocast.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/saved_tensors.h>

namespace tessera {
namespace {

int64_t version_of(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

/// One call of a module, with all that is needed to repeat it.
class Frame {
 public:
  Frame(Forward forward, Tensors inputs, c10::Device device)
      : forward_(std::move(forward)),
        inputs_(std::move(inputs)),
        device_(device),
        dtype_(Autocast::current(device)),
        random_(detail::random_state()),
        generator_(at::globalContext().defaultGenerator(device).get_state()) {
    std::ranges::transform(inputs_, std::back_inserter(versions_), version_of);
  }

  size_t add_saved() { return count_++; }

  /// Each tensor is handed over, so that it is freed as backward proceeds.
  at::Tensor take(size_t index) {
    if (saved_.empty() || !saved_[index].defined()) {
      replay();
    }
    return std::exchange(saved_[index], {});
  }

 private:
  void replay() {
    TESSERA_CHECK(std::ranges::equal(inputs_, versions_, {}, version_of),
                  "Recompute: an argument was changed in place after the forward pass.");
    auto generator = at::globalContext().defaultGenerator(device_);
    const auto restore = c10::make_scope_exit(
        [&, present = generator.get_state()] { generator.set_state(present); });
    generator.set_state(generator_);
    const detail::ScopedValue random(detail::random_state(), random_);
    const Autocast autocast(device_, dtype_);
    const at::AutoGradMode records(true);
    saved_.clear();
    const SavedTensorHooks hooks([this](const at::Tensor& tensor) {
      saved_.push_back(tensor.detach());
      return [] { return at::Tensor(); };
    });
    forward_(inputs_);
    detail::forget_shared_boundary();
    TESSERA_CHECK(
        saved_.size() == count_,
        "Recompute: the forward pass saved {} tensors the first time and {} the second. It "
        "must take the same path both times.",
        count_, saved_.size());
  }

  Forward forward_;
  Tensors inputs_;
  std::vector<int64_t> versions_;
  c10::Device device_;
  c10::ScalarType dtype_;
  detail::RandomState random_;
  at::Tensor generator_;
  size_t count_ = 0;
  Tensors saved_;
};

}  // namespace

void Recompute::apply(ModulePlan& plan) const {
  plan.wrappers.emplace_back(
      [device = plan.mesh.world().device()](const ForwardCall& call, Tensors inputs) {
        if (!at::GradMode::is_enabled()) {
          return call.run(std::move(inputs));
        }
        const auto frame = std::make_shared<Frame>(call.retain(), inputs, device);
        const SavedTensorHooks hooks([&frame](const at::Tensor& /*tensor*/) {
          return [frame, index = frame->add_saved()] { return frame->take(index); };
        });
        return call.run(std::move(inputs));
      });
}

}  // namespace tessera
