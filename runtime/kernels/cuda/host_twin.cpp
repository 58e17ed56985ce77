#include <tessera/runtime/kernels/cuda/launch.h>

namespace tessera::detail::gpu {
namespace {

template <SumsAlongRows Body>
void run_blocks(const Body& body) {
  const RowGrid& grid = body.grid;
  for (int64_t block = 0; block < grid.blocks; ++block) {
    for (int64_t row = block; row < grid.rows; row += grid.blocks) {
      auto sums = body.gather(row, 0);
      for (int lane = 1; lane < grid.lanes; ++lane) {
        sums = sums + body.gather(row, lane);
      }
      for (int lane = 0; lane < grid.lanes; ++lane) {
        body.finish(row, lane, sums);
      }
    }
  }
}

template <typename Body>
void run_blocks(const Body& body) {
  const int64_t blocks = blocks_for(body.items());
  for (int64_t block = 0; block < blocks; ++block) {
    for (int lane = 0; lane < kItemLanes; ++lane) {
      run_items(body, block, blocks, lane);
    }
  }
}

}  // namespace

void launch_on_host(const AnyBody& body) {
  std::visit([](const auto& known) { run_blocks(known); }, body);
}

}  // namespace tessera::detail::gpu
