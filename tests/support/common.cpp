#include "support/common.h"

#include <tessera/runtime/comm/world_state.h>

namespace tessera::testing {

TemporaryFolder::TemporaryFolder(std::optional<World> world) : world_(std::move(world)) {
  std::string name = fs::temp_directory_path() / "tessera test-XXXXXX";
  if (!world_ || world_->rank() == 0) {
    REQUIRE(mkdtemp(name.data()) != nullptr);
  }
  path = world_ ? detail::everyone_in(*world_).exchange("share a folder", name)[0] : name;
}

TemporaryFolder::~TemporaryFolder() {
  if (world_ && std::uncaught_exceptions() == 0) {
    CHECK_NOTHROW(world_->barrier());
  }
  if (!world_ || world_->rank() == 0) {
    std::error_code ignored;
    remove_all(path, ignored);
  }
}

}  // namespace tessera::testing
