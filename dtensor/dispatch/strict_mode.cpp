#include <atomic>

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/strict_mode.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>

namespace tessera {
namespace {

std::atomic<int> strict_modes = 0;

}  // namespace

void detail::refuse_if_strict(const std::function<std::string()>& what) {
  const auto describe = [&] {
    return fmt::format("{}{}{} needs {}", Recording::op, Recording::module.empty() ? "" : " in ",
                       Recording::module, what());
  };
  TESSERA_CHECK(strict_modes == 0, "strict mode: {}.", describe());
  Recording::add_unplanned(describe);
}

StrictMode::StrictMode() {
  ++strict_modes;
}

StrictMode::~StrictMode() {
  --strict_modes;
}

}  // namespace tessera
