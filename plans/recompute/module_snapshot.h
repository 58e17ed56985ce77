#pragma once

#include <torch/nn/module.h>

#include <tessera/dtensor/tensor/version.h>

namespace tessera::detail {

/// The buffers that the graph of a second pass has saved, each with the data that the pass left in
/// it. Backward must see that data, and not what the buffer holds by then.
struct SavedStates {
  void while_restored(const std::function<void()>& backward) const;

  std::vector<std::pair<at::Tensor, at::Tensor>> data;
};

/// A module's modes and the tensors that it may write, as a forward pass finds them.
///
/// A second pass runs on copies of those tensors, so it reads what the first one read, and its
/// writes are dropped. The exception is a cache: a buffer that the module refills only when a C++
/// member, such as a flag, says so. Such members cannot be restored, so a cache is not either, and
/// the two stay consistent.
class ModuleSnapshot {
 public:
  explicit ModuleSnapshot(torch::nn::Module& root);

  /// Records which tensors the first pass has written. Call it right after that pass.
  void note_writes();
  bool has_writes() const;
  /// Whether a second pass gets a copy of this tensor, whatever has happened to it since.
  bool restores(const at::Tensor& tensor) const;

  /// Runs `pass` with the module as it was, and then leaves the module as it is now. To find caches
  /// it may run `pass` again, and the last run is the one that counts.
  void repeat(const std::function<void()>& pass) const;
  /// Like `repeat`, for a pass whose graph is to be differentiated.
  SavedStates repeat_for_backward(const std::function<void()>& pass) const;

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
    /// A hash that changes when the tensor is written, taken before the first pass and again after.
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
