#include <c10/util/ScopeExit.h>

#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/generators.h>
#include <tessera/dtensor/support/hash.h>
#include <tessera/dtensor/support/random.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/autocast.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/saved_tensors.h>

namespace tessera {
namespace {

/// LibTorch's optimizers write past the version counter, but not past our count.
uint64_t version_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_inference()) {
    return 0;
  }
  auto* state = detail::state_of(tensor);
  return tensor._version() + (state != nullptr ? state->owner().writes : 0);
}

/// A tensor, and its version when it was put aside.
struct Watched {
  explicit Watched(at::Tensor value) : tensor(std::move(value)), version(version_of(tensor)) {}
  bool is_unchanged() const { return version_of(tensor) == version; }

  at::Tensor tensor;
  uint64_t version;
};

uint64_t shape_hash(const at::Tensor& tensor) {
  return detail::mix_all(static_cast<uint64_t>(tensor.scalar_type()), tensor.sizes());
}

/// Ends a replay at the last tensor that it saves, which spares a row layer's product and its sum.
struct AllSaved {};

/// One call of a module, with all that is needed to repeat it.
class Frame {
 public:
  Frame(ForwardFunction forward, Tensors inputs, const Tensors& parameters, c10::Device device)
      : forward_(std::move(forward)),
        inputs_(std::move(inputs)),
        device_(device),
        dtype_(Autocast::current(device)),
        random_(detail::random_state()),
        generators_(device) {
    for (const auto* tensors : {&std::as_const(inputs_), &parameters}) {
      for (const auto& tensor : *tensors) {
        sources_.emplace_back(tensor);
      }
    }
  }

  size_t add_saved(const at::Tensor& tensor) {
    shapes_.push_back(shape_hash(tensor));
    return shapes_.size() - 1;
  }

  /// Each tensor is handed over, so that it is freed as backward proceeds.
  at::Tensor take(size_t index) {
    if (index >= saved_.size() || !saved_[index].tensor.defined()) {
      replay();
    }
    TESSERA_CHECK(saved_[index].is_unchanged(),
                  "Recompute: the module changes a tensor in place that its gradient needs.");
    return std::exchange(saved_[index].tensor, {});
  }

 private:
  void replay() {
    TESSERA_CHECK(std::ranges::all_of(sources_, &Watched::is_unchanged),
                  "Recompute: an argument or a parameter was changed in place after the forward "
                  "pass.");
    const auto forget = c10::make_scope_exit(detail::forget_shared_boundary);
    const auto replayed = generators_.replay();
    const detail::ScopedValue random(detail::random_state(), random_);
    const Autocast autocast(device_, dtype_);
    const at::AutoGradMode records(true);
    saved_.clear();
    const detail::SavedTensorHooks hooks([this](const at::Tensor& tensor) {
      check_same_path(saved_.size() < shapes_.size() &&
                      shape_hash(tensor) == shapes_[saved_.size()]);
      saved_.emplace_back(tensor.detach());
      if (saved_.size() == shapes_.size()) {
        throw AllSaved();
      }
      return [] { return at::Tensor(); };
    });
    try {
      forward_(inputs_);
    } catch (const AllSaved&) {
      return;
    }
    check_same_path(false);
  }

  void check_same_path(bool is_same) const {
    TESSERA_CHECK(is_same,
                  "Recompute: the second forward pass differs from the first after {} of {} saved "
                  "tensors. It must take the same path both times.",
                  saved_.size(), shapes_.size());
  }

  ForwardFunction forward_;
  Tensors inputs_;
  std::vector<Watched> sources_;
  c10::Device device_;
  c10::ScalarType dtype_;
  detail::RandomState random_;
  detail::GeneratorStates generators_;
  std::vector<uint64_t> shapes_;
  std::vector<Watched> saved_;
};

}  // namespace

void Recompute::apply(ModulePlan& plan) const {
  plan.wrappers.emplace_back([&module = plan.module, device = plan.mesh.world().device()](
                                 const ForwardCall& call, Tensors inputs) {
    if (!at::GradMode::is_enabled()) {
      return call.run(std::move(inputs));
    }
    const auto frame = std::make_shared<Frame>(call.retain(), inputs, module.parameters(), device);
    const detail::SavedTensorHooks hooks([&frame](const at::Tensor& tensor) {
      return [frame, index = frame->add_saved(tensor)] { return frame->take(index); };
    });
    return call.run(std::move(inputs));
  });
}

}  // namespace tessera
