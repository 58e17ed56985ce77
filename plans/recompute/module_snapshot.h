#pragma once

#include <torch/nn/module.h>

#include <tessera/dtensor/tensor/version.h>

namespace tessera::detail {

/// A module's modes and the tensors that it may write, as a forward pass finds them.
///
/// A second pass runs on copies of those tensors, so it reads what the first one read, and its
/// writes are dropped. A cache is the exception: a buffer that the module fills only when a C++
/// member says so. Members cannot be put back, so a cache stays as it is, in step with its member.
class ModuleSnapshot {
 public:
  explicit ModuleSnapshot(torch::nn::Module& root);

  /// Must follow the first pass.
  void note_writes();
  bool has_writes() const;
  /// Whether a second pass gets a copy of this tensor, whatever has happened to it since.
  bool restores(const at::Tensor& tensor) const;

  /// Runs `pass` with the module as it was, and then leaves the module as it is now. To find caches
  /// it may run `pass` again, and the last run is the one that counts.
  void repeat(const std::function<void()>& pass) const;
  /// The same, for a pass whose own graph `backward` then runs.
  void repeat_and_differentiate(const std::function<void()>& pass,
                                const std::function<void()>& backward) const;

 private:
  struct Modes {
    std::vector<bool> is_training;
    std::vector<bool> requires_grad;
  };
  /// A buffer, or a parameter that the module may use as one.
  struct State {
    at::Tensor tensor;
    /// Undefined if the second pass is to use the tensor itself.
    at::Tensor copy;
    /// Tells later writes. It is taken before the first pass, and again after it.
    uint64_t mark;
    bool was_written = false;
  };

  Modes read_modes() const;
  void write_modes(const Modes& modes) const;
  /// For each state, what the pass has written to it, or an undefined tensor.
  std::vector<at::Tensor> run_on_copies(const std::function<void()>& pass) const;

  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<at::Tensor> parameters_;
  std::vector<uint64_t> parameter_versions_;
  Modes modes_;
  std::vector<State> states_;
  bool has_first_pass_ended_ = false;
};

}  // namespace tessera::detail
