#pragma once

#include <tessera/models/exported/program.h>
#include <tessera/plans/hooks.h>
#include <tessera/runtime/io/file.h>

namespace tessera::detail::pt2 {

/// Runs a program's steps through LibTorch's dispatcher, as Python would. So autograd, Autocast and
/// distributed tensors see nothing unusual.
class Interpreter : public std::enable_shared_from_this<Interpreter> {
 public:
  explicit Interpreter(const Path& path);

  /// `is_training` is the mode of the root.
  Tensors run(const Tensors& inputs, bool is_training) const;

  /// Shared with the parameters that have yet to be read.
  std::shared_ptr<const MappedFile> file;
  Program program;
  /// One for each of the program's. The root's is null, since the root owns this.
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
  Tensors tensors;

 private:
  struct Frame;

  void run_steps(const ModuleCall& call, Frame& frame) const;
  void run_call(const ModuleCall& call, Frame& frame) const;
  Tensors run_on(const ModuleCall& call, const Tensors& inputs, Frame& frame) const;
};

}  // namespace tessera::detail::pt2
