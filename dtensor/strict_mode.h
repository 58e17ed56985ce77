#pragma once

namespace tessera {

/// While one lives, on any thread, an op throws if it has no sharding rule or would communicate
/// implicitly. Styles, `redistribute`, FSDP and the reduction of 0-dim results still communicate.
class StrictMode {
 public:
  StrictMode();
  ~StrictMode();
  StrictMode(const StrictMode&) = delete;
  StrictMode& operator=(const StrictMode&) = delete;
};

}  // namespace tessera
