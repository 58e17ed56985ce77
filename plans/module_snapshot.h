#pragma once

#include <torch/nn/module.h>

namespace tessera::detail {

/// A module's modes, frozen parameters and running statistics, as a forward pass finds them. Other
/// buffers are left alone, since a cache must stay in step with the C++ members that describe it.
class ModuleSnapshot {
 public:
  explicit ModuleSnapshot(torch::nn::Module& root);

  /// Runs `pass` with the module as it was, and then leaves the module as it is now.
  void repeat(const std::function<void()>& pass) const;

 private:
  struct Values {
    std::vector<bool> is_training;
    std::vector<bool> requires_grad;
    std::vector<at::Tensor> statistics;
  };

  Values read() const;
  void write(const Values& values) const;

  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> statistics_;
  Values values_;
};

}  // namespace tessera::detail
