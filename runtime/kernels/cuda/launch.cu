#include <cub/block/block_reduce.cuh>

#include <tessera/runtime/kernels/cuda/launch.h>

namespace tessera::detail::gpu {
namespace {

// Without __grid_constant__, each thread would copy a body that has an array to its own stack.

template <typename Body>
__global__ void __launch_bounds__(kItemLanes) item_kernel(const __grid_constant__ Body body) {
  run_items(body, blockIdx.x, gridDim.x, static_cast<int>(threadIdx.x));
}

struct Plus {
  template <typename Sums>
  __device__ Sums operator()(const Sums& left, const Sums& right) const {
    return left + right;
  }
};

template <typename Body, int kLanes>
__global__ void __launch_bounds__(kLanes) row_kernel(const __grid_constant__ Body body) {
  using Sums = typename Body::Sums;
  using Reduction = cub::BlockReduce<Sums, kLanes>;
  __shared__ typename Reduction::TempStorage scratch;
  __shared__ Sums total;
  const auto lane = static_cast<int>(threadIdx.x);
  for (int64_t row = blockIdx.x; row < body.grid.rows; row += gridDim.x) {
    const Sums reduced = Reduction(scratch).Reduce(body.gather(row, lane), Plus());
    // Only the first lane has the result.
    if (lane == 0) {
      total = reduced;
    }
    __syncthreads();
    const Sums sums = total;
    // The next row will overwrite `total` and `scratch`.
    __syncthreads();
    body.finish(row, lane, sums);
  }
}

template <typename Body>
void launch(const Body& body, cudaStream_t stream) {
  static_assert(sizeof(Body) <= 4096, "a kernel's arguments may take 4 KiB");
  // CUDA refuses a launch of no blocks.
  if constexpr (SumsAlongRows<Body>) {
    const auto blocks = static_cast<unsigned>(body.grid.blocks);
    if (blocks > 0 && body.grid.lanes == RowGrid::kFewLanes) {
      row_kernel<Body, RowGrid::kFewLanes><<<blocks, RowGrid::kFewLanes, 0, stream>>>(body);
    } else if (blocks > 0) {
      row_kernel<Body, RowGrid::kManyLanes><<<blocks, RowGrid::kManyLanes, 0, stream>>>(body);
    }
  } else if (const auto blocks = static_cast<unsigned>(blocks_for(body.items())); blocks > 0) {
    item_kernel<<<blocks, kItemLanes, 0, stream>>>(body);
  }
}

}  // namespace

void launch_on_stream(const AnyBody& body, void* stream) {
  std::visit([&](const auto& known) { launch(known, static_cast<cudaStream_t>(stream)); }, body);
}

}  // namespace tessera::detail::gpu
