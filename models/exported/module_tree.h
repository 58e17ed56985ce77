#pragma once

#include <tessera/models/exported/interpreter.h>

namespace tessera::detail::pt2 {

/// Makes the interpreter's tensors and modules, and registers them under `root` by their names.
void build_module_tree(Interpreter& interpreter, torch::nn::Module& root);

}  // namespace tessera::detail::pt2
