#pragma once

#include <torch/nn/module.h>

#include <tessera/dtensor/tensor/watched.h>

namespace tessera::detail {

/// What a forward pass reads in a module besides its parameters' values: the modes, which
/// parameters are frozen, and the buffers.
class ModuleSnapshot {
 public:
  /// Larger buffers are not copied, so they must stay as the pass leaves them.
  static constexpr int64_t kLargestCopied = 1 << 16;

  /// Taken before the pass.
  explicit ModuleSnapshot(torch::nn::Module& root);
  void note_end_of_pass();

  /// If so, `repeat` needs the whole pass, to see whether it writes to them again.
  bool pass_writes_buffers() const;
  /// Runs the pass with the module as it was, and then leaves the module as it is now.
  void repeat(const std::function<void()>& pass);

 private:
  struct Flags {
    std::vector<bool> is_training;
    std::vector<bool> requires_grad;
  };
  struct CopiedBuffer {
    Watched buffer;
    at::Tensor before;
    /// Defined if the pass wrote to the buffer.
    at::Tensor after;
  };

  Flags read_flags() const;
  void write_flags(const Flags& flags) const;
  void check_large_buffers() const;
  /// False if a buffer has turned out to be a cache, which only the first pass filled.
  bool try_to_repeat(const std::function<void()>& pass);

  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<at::Tensor> parameters_;
  Flags flags_;
  std::vector<CopiedBuffer> copied_;
  std::vector<Watched> large_;
};

}  // namespace tessera::detail
