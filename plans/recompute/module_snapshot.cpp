#include <list>
#include <unordered_set>

#include <c10/util/ScopeExit.h>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/recompute/module_snapshot.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/tensors.h>
#include <tessera/runtime/support/weak_tensor_map.h>

namespace tessera::detail {
namespace {

/// The copy of a tensor up to this size is always kept, since kernels such as batch norm's write
/// without raising a version. That of a larger one is kept only if the pass is seen to write it.
constexpr int64_t kMostAlwaysCopied = 1 << 16;

/// Whether each tensor that `repeat` has tested is a cache, as ModuleSnapshot defines one.
WeakTensorMap<bool>& known_caches() {
  static auto* const caches = new WeakTensorMap<bool>;
  return *caches;
}

bool is_cache(const at::Tensor& tensor) {
  return known_caches().find(tensor).value_or(false);
}

/// A hash that changes when the tensor is written in place or given new data by `set_data`.
uint64_t mark_of(const at::Tensor& tensor) {
  const void* state = state_of(tensor);
  const void* data = state != nullptr ? state : tensor.storage().unsafeGetStorageImpl();
  return mix(version_of(tensor), reinterpret_cast<uintptr_t>(data));
}

bool can_be_copied(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_nested() && !tensor.is_inference();
}

at::Tensor copy_of(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  return tensor.clone();
}

/// Some modules keep mutable state in small frozen parameters. A parameter that FSDP has sharded is
/// always taken for a weight.
bool may_be_state(const at::Tensor& parameter) {
  const auto* state = state_of(parameter);
  return !parameter.requires_grad() && parameter.numel() <= kMostAlwaysCopied &&
         (state == nullptr || state->spec->marks.storage == 0);
}

/// While it lives, a tensor has the data and the version counter of another, so the graphs that
/// have saved the tensor see no write.
class Substitution {
 public:
  Substitution(at::Tensor tensor, const at::Tensor& data)
      : tensor_(std::move(tensor)), own_(tensor_.tensor_data()) {
    rebind(tensor_, data);
    tensor_.unsafeGetTensorImpl()->set_version_counter(
        data.unsafeGetTensorImpl()->version_counter());
  }
  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;
  ~Substitution() {
    rebind(tensor_, own_);
    tensor_.unsafeGetTensorImpl()->set_version_counter(
        own_.unsafeGetTensorImpl()->version_counter());
  }

 private:
  at::Tensor tensor_;
  at::Tensor own_;
};

}  // namespace

ModuleSnapshot::ModuleSnapshot(torch::nn::Module& root)
    : modules_(root.modules()), parameters_(root.parameters()), modes_(read_modes()) {
  auto tensors = root.buffers();
  for (const auto& parameter : parameters_) {
    parameter_versions_.push_back(version_of(parameter));
    if (parameter.defined() && may_be_state(parameter)) {
      tensors.push_back(parameter);
    }
  }
  std::unordered_set<const void*> seen;
  for (const auto& tensor : tensors) {
    if (can_be_copied(tensor) && !is_cache(tensor) &&
        seen.insert(tensor.unsafeGetTensorImpl()).second) {
      auto copy = copy_of(tensor);
      states_.push_back({tensor, std::move(copy), mark_of(tensor)});
    }
  }
}

void ModuleSnapshot::note_writes() {
  has_first_pass_ended_ = true;
  for (auto& [tensor, copy, mark, was_written] : states_) {
    was_written = std::exchange(mark, mark_of(tensor)) != mark_of(tensor);
    if (copy.sizes() != tensor.sizes()) {
      known_caches().set(tensor, true);
    } else if (!was_written && tensor.numel() > kMostAlwaysCopied &&
               (state_of(tensor) != nullptr || !tensor.is_cpu() || tensor.equal(copy))) {
      copy.reset();
    }
  }
  // The other parameters are too large to copy before the pass, so copy those that it wrote now.
  // Such writes, like that of `max_norm`, usually change nothing when repeated. If they do, the
  // check of the second pass's values reports it.
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (const auto& parameter = parameters_[index];
        version_of(parameter) != parameter_versions_[index] && !restores(parameter)) {
      states_.push_back({parameter, copy_of(parameter), mark_of(parameter), true});
    }
  }
}

bool ModuleSnapshot::has_writes() const {
  return std::ranges::any_of(states_, &State::was_written);
}

bool ModuleSnapshot::restores(const at::Tensor& tensor) const {
  return std::ranges::any_of(states_, [&](const State& state) {
    return state.copy.defined() && state.tensor.is_same(tensor);
  });
}

void ModuleSnapshot::repeat(const std::function<void()>& pass) const {
  const auto restore = c10::make_scope_exit([this, now = read_modes()] { write_modes(now); });
  write_modes(modes_);
  const auto written = run_on_copies(pass);
  if (!has_first_pass_ended_) {
    return;
  }
  // A cache shows itself when two runs of one call disagree on whether to write it. If a later call
  // has written it too, the first two runs may agree by chance, and a third one decides.
  std::optional<Tensors> written_again;
  bool has_found_cache = false;
  for (size_t index = 0; index < states_.size(); ++index) {
    const auto& [tensor, copy, mark, was_written] = states_[index];
    const auto known = known_caches().find(tensor);
    const bool is_written = written[index].defined();
    const bool is_in_doubt = is_written && !known && mark_of(tensor) != mark;
    if (!copy.defined() || known.value_or(false) || (is_written == was_written && !is_in_doubt)) {
      continue;
    }
    if (is_written == was_written && !written_again) {
      written_again = run_on_copies(pass);
    }
    const bool is_a_cache = is_written != was_written || !written_again.value()[index].defined();
    known_caches().set(tensor, is_a_cache);
    has_found_cache |= is_a_cache;
    if (is_a_cache && is_written) {
      tensor.set_data(written[index]);
    }
  }
  if (has_found_cache) {
    run_on_copies(pass);
  }
}

Tensors ModuleSnapshot::run_on_copies(const std::function<void()>& pass) const {
  std::list<Substitution> substitutions;
  std::vector<uint64_t> marks;
  for (const auto& state : states_) {
    if (state.copy.defined() && !is_cache(state.tensor)) {
      substitutions.emplace_back(state.tensor, copy_of(state.copy));
    }
    marks.push_back(mark_of(state.tensor));
  }
  pass();
  Tensors written;
  for (size_t index = 0; index < states_.size(); ++index) {
    const auto& tensor = states_[index].tensor;
    written.push_back(mark_of(tensor) != marks[index] ? tensor.tensor_data() : at::Tensor());
  }
  return written;
}

SavedStates ModuleSnapshot::repeat_for_backward(const std::function<void()>& pass) const {
  std::map<size_t, at::Tensor> saved;
  std::vector<size_t> owners;
  for (const auto& state : states_) {
    owners.push_back(state.tensor.use_count());
  }
  repeat([&] {
    pass();
    saved.clear();
    for (size_t index = 0; index < states_.size(); ++index) {
      if (const auto& tensor = states_[index].tensor; tensor.use_count() > owners[index]) {
        saved[index] = tensor.tensor_data();
      }
    }
  });
  SavedStates result;
  for (const auto& [index, data] : saved) {
    result.data.emplace_back(states_[index].tensor, data);
  }
  return result;
}

void SavedStates::while_restored(const std::function<void()>& backward) const {
  std::list<Substitution> substitutions;
  for (const auto& [tensor, earlier] : data) {
    substitutions.emplace_back(tensor, earlier);
  }
  backward();
}

ModuleSnapshot::Modes ModuleSnapshot::read_modes() const {
  Modes modes;
  for (const auto& module : modules_) {
    modes.is_training.push_back(module->is_training());
  }
  for (const auto& parameter : parameters_) {
    modes.requires_grad.push_back(parameter.requires_grad());
  }
  return modes;
}

void ModuleSnapshot::write_modes(const Modes& modes) const {
  // `train` reaches the children too, which come later in the list.
  for (size_t index = 0; index < modules_.size(); ++index) {
    if (modules_[index]->is_training() != modes.is_training[index]) {
      modules_[index]->train(modes.is_training[index]);
    }
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].requires_grad() != modes.requires_grad[index]) {
      parameters_[index].set_requires_grad(modes.requires_grad[index]);
    }
  }
}

}  // namespace tessera::detail
