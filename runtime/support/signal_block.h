#pragma once

#include <csignal>

namespace tessera::detail {

/// Threads started while this lives take no signals. So the program's handlers run on its own
/// threads, and a write to a closed socket, which Gloo and libuv do not guard, cannot kill it.
class SignalBlock {
 public:
  SignalBlock();
  ~SignalBlock();
  SignalBlock(const SignalBlock&) = delete;
  SignalBlock& operator=(const SignalBlock&) = delete;

 private:
  sigset_t previous_;
};

}  // namespace tessera::detail
