#pragma once

#include <tessera/runtime/io/file.h>

// What --model names.
namespace tessera::detail {

/// The source of a command that has no --model. It is the default preset, even where a folder or a
/// file of the working directory has that name.
Path default_model();
/// For example "the weights of the folder base".
std::string describe_weights(const Path& source);
/// Throws if `source` holds weights in a form that --model does not take.
void check_model_source(const Path& source);

}  // namespace tessera::detail
