#include <c10/util/ScopeExit.h>

#include <tessera/dtensor/support/error.h>
#include <tessera/plans/module_snapshot.h>

namespace tessera::detail {

ModuleSnapshot::ModuleSnapshot(torch::nn::Module& root)
    : modules_(root.modules()), parameters_(root.parameters()), flags_(read_flags()) {
  for (const auto& buffer : root.buffers()) {
    if (buffer.numel() > kLargestCopied) {
      large_.emplace_back(buffer);
    } else if (!buffer.is_inference()) {
      copied_.push_back({Watched(buffer), buffer.detach().clone()});
    }
  }
}

void ModuleSnapshot::note_end_of_pass() {
  for (auto& [buffer, before, after] : copied_) {
    if (!buffer.is_unchanged()) {
      // One that has grown is a cache.
      (buffer.tensor.sizes() == before.sizes() ? after : before) = buffer.tensor.detach().clone();
    }
  }
  for (auto& buffer : large_) {
    buffer = Watched(buffer.tensor);
  }
}

bool ModuleSnapshot::pass_writes_buffers() const {
  return std::ranges::any_of(copied_, [](const auto& copy) { return copy.after.defined(); });
}

void ModuleSnapshot::repeat(const std::function<void()>& pass) {
  check_large_buffers();
  const auto restore = c10::make_scope_exit([this, now = read_flags()] { write_flags(now); });
  write_flags(flags_);
  while (!try_to_repeat(pass)) {
  }
  check_large_buffers();
}

bool ModuleSnapshot::try_to_repeat(const std::function<void()>& pass) {
  std::vector<at::Tensor> now;
  const auto restore = c10::make_scope_exit([&] {
    // Backwards, since two modules may hold one buffer.
    for (size_t index = now.size(); index-- > 0;) {
      copied_[index].buffer.tensor.set_data(now[index]);
    }
  });
  for (const auto& copy : copied_) {
    now.push_back(copy.buffer.tensor.variable_data());
    copy.buffer.tensor.set_data(copy.before.clone());
  }
  for (auto& copy : copied_) {
    copy.buffer = Watched(copy.buffer.tensor);
  }
  pass();
  bool is_faithful = true;
  for (auto& [buffer, before, after] : copied_) {
    if (after.defined() && buffer.is_unchanged()) {
      before = std::exchange(after, {});
      is_faithful = false;
    }
  }
  return is_faithful;
}

ModuleSnapshot::Flags ModuleSnapshot::read_flags() const {
  Flags flags;
  for (const auto& module : modules_) {
    flags.is_training.push_back(module->is_training());
  }
  for (const auto& parameter : parameters_) {
    flags.requires_grad.push_back(parameter.requires_grad());
  }
  return flags;
}

void ModuleSnapshot::write_flags(const Flags& flags) const {
  // `train` reaches the children too, which come later in the list.
  for (size_t index = 0; index < modules_.size(); ++index) {
    if (modules_[index]->is_training() != flags.is_training[index]) {
      modules_[index]->train(flags.is_training[index]);
    }
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].requires_grad() != flags.requires_grad[index]) {
      parameters_[index].set_requires_grad(flags.requires_grad[index]);
    }
  }
}

void ModuleSnapshot::check_large_buffers() const {
  for (const auto& buffer : large_) {
    TESSERA_CHECK(buffer.is_unchanged(),
                  "Recompute: a buffer of shape {} changes between the passes or in each of them. "
                  "Only those of up to {} elements may.",
                  buffer.tensor.sizes().vec(), kLargestCopied);
  }
}

}  // namespace tessera::detail
