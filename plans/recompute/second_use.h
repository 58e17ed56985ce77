#pragma once

namespace tessera::detail {

/// Recompute frees a saved tensor when backward has used it, and a second use would run the module
/// yet again. Set this while an autograd node runs that will be run once more. The tensors that it
/// uses then live as long as it keeps them.
inline thread_local bool node_will_run_again = false;

}  // namespace tessera::detail
