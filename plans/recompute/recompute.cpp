#include <deque>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <tessera/dtensor/dispatch/local_code.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/dtensor/torch_hooks/saved_tensors.h>
#include <tessera/plans/autocast.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/recompute/module_snapshot.h>
#include <tessera/plans/recompute/second_use.h>
#include <tessera/plans/recompute/value_sample.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/generators.h>
#include <tessera/runtime/support/hash.h>

namespace tessera {
namespace {

using detail::version_of;

/// How many of a pass's last activations are compared with those of the second pass.
constexpr size_t kComparedTensors = 2;

/// A tensor, and its version when it was put aside.
struct Watched {
  explicit Watched(at::Tensor value) : tensor(std::move(value)), version(version_of(tensor)) {}
  bool is_unchanged() const { return version_of(tensor) == version; }

  at::Tensor tensor;
  uint64_t version;
};

bool have_same_data(const at::Tensor& left, const at::Tensor& right) {
  return detail::state_of(left) == detail::state_of(right) && left.is_alias_of(right) &&
         left.storage_offset() == right.storage_offset() && left.sizes() == right.sizes() &&
         left.strides() == right.strides();
}

/// A tensor, and data that `set_data` has given it or may take from it.
struct Binding {
  at::Tensor tensor;
  at::Tensor data;
};

/// While it lives, tensors have the data of `earlier` again.
class EarlierData {
 public:
  explicit EarlierData(const std::vector<Binding>& earlier) {
    for (const auto& [tensor, data] : earlier) {
      if (!have_same_data(tensor, data)) {
        later_.push_back({tensor, tensor.variable_data()});
        tensor.set_data(data);
      }
    }
  }
  EarlierData(const EarlierData&) = delete;
  EarlierData& operator=(const EarlierData&) = delete;
  ~EarlierData() {
    for (const auto& [tensor, data] : later_) {
      tensor.set_data(data);
    }
  }

  /// What backward finds if autograd saves `tensor` itself, and not a value made from it.
  at::Tensor as_saved(const at::Tensor& tensor) const {
    const auto found = std::ranges::find_if(
        later_, [&](const Binding& later) { return later.tensor.is_same(tensor); });
    return found != later_.end() ? found->data : tensor.detach();
  }

 private:
  std::vector<Binding> later_;
};

uint64_t shape_hash(const at::Tensor& tensor) {
  return detail::mix_all(static_cast<uint64_t>(tensor.scalar_type()), tensor.sizes());
}

/// Thrown to end the second forward pass once it has saved its last tensor. That skips a final
/// row-parallel layer's matrix product and its reduction.
struct AllSaved {};

/// One call of a module, with all that is needed to repeat it.
class Frame : public std::enable_shared_from_this<Frame> {
 public:
  Frame(ForwardFunction forward, Tensors inputs, torch::nn::Module& module, c10::Device device)
      : forward_(std::move(forward)),
        inputs_(std::move(inputs)),
        module_(module),
        device_(device),
        dtype_(Autocast::current(device)),
        random_(detail::random_state()),
        generators_(device) {
    for (const auto& tensors : {inputs_, module.parameters()}) {
      for (const auto& tensor : tensors) {
        sources_.emplace_back(tensor);
      }
    }
  }

  /// The last activations that were saved, with their indices among the saved tensors. Their graph
  /// owns the frame, so storing them in the frame would make a reference cycle.
  using Latest = std::deque<std::pair<size_t, at::Tensor>>;

  size_t add_saved(const at::Tensor& tensor, Latest& latest) {
    const auto* state = detail::state_of(tensor);
    const bool is_given = (state != nullptr && state->spec->marks.is_weight) ||
                          std::ranges::any_of(inputs_, [&](const at::Tensor& input) {
                            return input.is_same(tensor);
                          });
    if (!is_given && detail::ValueSample::suits(tensor)) {
      latest.emplace_back(shapes_.size(), tensor);
      if (latest.size() > kComparedTensors) {
        latest.pop_front();
      }
    }
    shapes_.push_back(shape_hash(tensor));
    return shapes_.size() - 1;
  }

  /// Called after the pass, which may itself give a parameter its first data.
  void finish(const Latest& latest) {
    for (const auto& [index, tensor] : latest) {
      samples_.emplace_back(index, tensor);
    }
    module_.note_writes();
    for (const auto& source : sources_) {
      if (source.tensor.defined() && source.tensor.has_storage() && !source.tensor.is_nested()) {
        data_.push_back({source.tensor, source.tensor.variable_data()});
      }
    }
    std::erase_if(sources_, [&](const Watched& source) { return module_.restores(source.tensor); });
  }

  /// Returns a saved tensor, running the forward pass again if need be. The frame drops its
  /// reference, so that activations are freed as backward proceeds.
  at::Tensor take(size_t index) {
    if (index >= saved_.size() || !saved_[index].tensor.defined()) {
      const EarlierData data(data_);
      TESSERA_CHECK(std::ranges::all_of(sources_, &Watched::is_unchanged),
                    "Recompute: an argument or a parameter was changed in place, during or after "
                    "the forward pass.");
      module_.repeat([&] { replay(data); });
      for (const auto& [place, sample] : samples_) {
        if (saved_[place].is_unchanged()) {
          sample.check(saved_[place].tensor, dtype_, "Recompute");
        }
      }
    }
    TESSERA_CHECK(saved_[index].is_unchanged(),
                  "Recompute: the module changes a tensor in place that its gradient needs.");
    return std::exchange(saved_[index].tensor, {});
  }

 private:
  void replay(const EarlierData& data) {
    const auto forget = c10::make_scope_exit(detail::forget_shared_boundary);
    const auto replayed = generators_.replay();
    const detail::ScopedValue random(detail::random_state(), random_);
    // The node that needs a saved tensor may be one of local code, though the module is not.
    const detail::ScopedValue outside(detail::pass_in_local_code, std::optional<int>());
    const Autocast autocast(device_, dtype_);
    const at::AutoGradMode records(true);
    saved_.clear();
    const detail::ScopedValue replaying(is_replaying_, true);
    const int task = torch::autograd::get_current_graph_task_id();
    const detail::SavedTensorHooks hooks([&](const at::Tensor& tensor) {
      auto unpack = save_again(data.as_saved(tensor));
      // The module may itself run a backward pass, which must not be cut short. One that writes
      // to its state runs to the end, so that the two passes' writes can be compared.
      if (saved_.size() == shapes_.size() && !module_.has_writes() &&
          task == torch::autograd::get_current_graph_task_id()) {
        throw AllSaved();
      }
      return unpack;
    });
    try {
      forward_(inputs_);
    } catch (const AllSaved&) {
      return;
    }
    check_same_path(saved_.size() == shapes_.size());
  }

  /// The replay's graph lives on if the module keeps one of its tensors. It must hold neither the
  /// activations nor the frame, which holds the module.
  detail::SavedTensorHooks::Unpack save_again(const at::Tensor& tensor) {
    const size_t index = saved_.size();
    if (index == shapes_.size()) {
      return [tensor] { return tensor; };
    }
    check_same_path(shape_hash(tensor) == shapes_[index]);
    saved_.emplace_back(tensor);
    return [weak = weak_from_this(), index] {
      const auto frame = weak.lock();
      TESSERA_CHECK(
          frame,
          "Recompute: a tensor that the module keeps has lost its graph in an earlier "
          "backward pass. Add the losses up, or keep the first one and retain its graph.");
      return frame->is_replaying_ ? frame->saved_.at(index).tensor : frame->take(index);
    };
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
  std::vector<Binding> data_;
  detail::ModuleSnapshot module_;
  c10::Device device_;
  c10::ScalarType dtype_;
  detail::RandomState random_;
  detail::GeneratorStates generators_;
  std::vector<uint64_t> shapes_;
  std::vector<std::pair<size_t, detail::ValueSample>> samples_;
  std::vector<Watched> saved_;
  bool is_replaying_ = false;
};

}  // namespace

void Recompute::apply(ModulePlan& plan) const {
  plan.wrappers.emplace_back([&module = plan.module, device = plan.mesh.world().device()](
                                 const ForwardCall& call, Tensors inputs) {
    if (!at::GradMode::is_enabled()) {
      return call.run(std::move(inputs));
    }
    const auto frame = std::make_shared<Frame>(call.retain(), inputs, module, device);
    Frame::Latest latest;
    const detail::SavedTensorHooks hooks([&](const at::Tensor& tensor) {
      return [frame, index = frame->add_saved(tensor, latest), kept = at::Tensor()]() mutable {
        auto saved = kept.defined() ? kept : frame->take(index);
        kept = detail::node_will_run_again ? saved : at::Tensor();
        return saved;
      };
    });
    auto outputs = call.run(std::move(inputs));
    frame->finish(latest);
    return outputs;
  });
}

}  // namespace tessera
