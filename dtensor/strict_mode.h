#pragma once

namespace tessera {

/// While one lives, on any thread, an op throws rather than take the fallback or communicate by
/// itself. Styles, `redistribute`, FSDP and the reduction of 0-dim results still communicate.
class StrictMode {
 public:
  StrictMode();
  ~StrictMode();
  StrictMode(const StrictMode&) = delete;
  StrictMode& operator=(const StrictMode&) = delete;
};

}  // namespace tessera
