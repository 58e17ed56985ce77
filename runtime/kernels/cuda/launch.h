#pragma once

#include <variant>

#include <tessera/runtime/kernels/cuda/block_bodies.h>
#include <tessera/runtime/kernels/cuda/random_bodies.h>
#include <tessera/runtime/kernels/cuda/training_bodies.h>

// A body holds a kernel's arguments, and all its arithmetic and indexing. It compiles for the GPU
// and for the host, so tests with no GPU run the same code. There are two kinds:
//
// - One with `items()` is called once for each item, in any order.
// - One with a `grid` sums along rows. Each lane of a block calls `gather`, the results are added,
//   and each lane calls `finish` with the total.
namespace tessera::detail::gpu {

using AnyBody =
    std::variant<NormBody, NormBackwardBody, SwiGluBody, SwiGluBackwardBody, RotateBody,
                 LogitStatisticsBody, LogitGradientBody, AdamBody, FillBody<Formula::Kind::Uniform>,
                 FillBody<Formula::Kind::Normal>, FillBody<Formula::Kind::Bernoulli>, DropoutBody>;

template <typename Body>
concept SumsAlongRows = requires { typename Body::Sums; };

constexpr int kItemLanes = 256;
constexpr int64_t kMostBlocks = 1 << 20;

inline int64_t blocks_for(int64_t items) {
  return std::min((items + kItemLanes - 1) / kItemLanes, kMostBlocks);
}

/// The work of one thread.
template <typename Body>
TESSERA_ON_GPU void run_items(const Body& body, int64_t block, int64_t blocks, int lane) {
  const int64_t items = body.items();
  for (int64_t item = block * kItemLanes + lane; item < items; item += blocks * kItemLanes) {
    body(item);
  }
}

/// Defined only where nvcc is used. `stream` is a `cudaStream_t` of the current device.
void launch_on_stream(const AnyBody& body, void* stream);

/// The same blocks and lanes, one after another. The body's addresses must be the host's.
void launch_on_host(const AnyBody& body);

}  // namespace tessera::detail::gpu
