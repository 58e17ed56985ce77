#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/factories.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

using namespace detail;

namespace {

DistributedTensor make(std::string_view operation, at::IntArrayRef sizes, const DeviceMesh& mesh,
                       const Placements& placements, const at::TensorOptions& options,
                       const std::function<void(at::Tensor&)>& fill) {
  install();
  TESSERA_CHECK(std::ranges::all_of(sizes, [](int64_t size) { return size >= 0; }),
                "{}: the sizes {} must not be negative.", operation, sizes.vec());
  const auto layout = place(replicated_layout(mesh, sizes), mesh, placements, operation);
  const auto device = options.device_opt().value_or(mesh.world().device());
  auto tensor = allocate(make_spec(mesh, layout.reduced()),
                         options.device(device).requires_grad(std::nullopt));
  if (mesh.contains_this_rank()) {
    fill(tensor);
  } else if (operation.starts_with("rand")) {
    // Ranks outside the mesh must stay in step with those that draw.
    next_random_key();
  }
  if (!sizes.empty()) {
    tensor = conform(tensor, make_spec(mesh, layout), operation);
  }
  return DistributedTensor(options.requires_grad() ? tensor.requires_grad_() : tensor);
}

}  // namespace

DistributedTensor empty(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                        const at::TensorOptions& options) {
  return make("empty", sizes, mesh, placements, options, [](at::Tensor&) {});
}

DistributedTensor zeros(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                        const at::TensorOptions& options) {
  return make("zeros", sizes, mesh, placements, options, [](at::Tensor& made) { made.zero_(); });
}

DistributedTensor ones(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                       const at::TensorOptions& options) {
  return make("ones", sizes, mesh, placements, options, [](at::Tensor& made) { made.fill_(1); });
}

DistributedTensor full(at::IntArrayRef sizes, const at::Scalar& value, const DeviceMesh& mesh,
                       const Placements& placements, const at::TensorOptions& options) {
  // The dtype follows the value, as in `torch::full`.
  const auto typed =
      options.dtype(at::full({}, value, options.requires_grad(std::nullopt)).dtype());
  return make("full", sizes, mesh, placements, typed, [&](at::Tensor& made) { made.fill_(value); });
}

DistributedTensor rand(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                       const at::TensorOptions& options) {
  return make("rand", sizes, mesh, placements, options, [](at::Tensor& made) { made.uniform_(); });
}

DistributedTensor randn(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                        const at::TensorOptions& options) {
  return make("randn", sizes, mesh, placements, options, [](at::Tensor& made) { made.normal_(); });
}

}  // namespace tessera
