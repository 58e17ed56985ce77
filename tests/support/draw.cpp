#include "support/draw.h"

#include <tessera/training/run/stages.h>

namespace tessera::testing {

std::vector<int64_t> Draw::shape(int64_t ndim) {
  std::vector<int64_t> sizes(ndim);
  std::ranges::generate(sizes, [&] { return size(); });
  return sizes;
}

std::vector<int64_t> Draw::broadcastable(std::vector<int64_t> sizes) {
  if (flag()) {
    sizes.erase(sizes.begin(), sizes.begin() + between(0, std::ssize(sizes)));
    std::ranges::replace_if(sizes, [&](int64_t) { return below(3) == 0; }, 1);
  }
  return sizes;
}

std::vector<int64_t> Draw::reshaping(const at::Tensor& tensor) {
  std::vector<int64_t> sizes{1};
  for (int64_t rest : tensor.sizes()) {
    for (int64_t factor = 2; factor <= 5 || rest != 1; ++factor) {
      const int64_t taken = factor > 5 || rest == 0 ? rest : rest % factor == 0 ? factor : 1;
      rest = taken == rest ? 1 : rest / taken;
      if (below(taken == 1 ? 12 : 2) == 0 && sizes.size() < 5) {
        sizes.push_back(1);
      }
      sizes.back() *= taken;
    }
  }
  if (flag()) {
    std::ranges::reverse(sizes);
  }
  return sizes;
}

std::vector<int64_t> Draw::permutation(int64_t size) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, engine_);
  return order;
}

std::vector<int64_t> Draw::dims(const at::Tensor& tensor) {
  auto order = permutation(tensor.dim());
  order.resize(std::min(tensor.dim(), between(1, tensor.dim())));
  return order;
}

at::Tensor Draw::integers(at::IntArrayRef sizes, int64_t least, int64_t most) {
  auto tensor = at::empty(sizes, at::kLong);
  std::generate_n(tensor.data_ptr<int64_t>(), tensor.numel(), [&] { return between(least, most); });
  return tensor;
}

at::Tensor Draw::reals(at::IntArrayRef sizes) {
  return (integers(sizes, -12, 11).to(at::kDouble) * 2 + 1) / 16;
}

DeviceMesh Draw::mesh(const World& world) {
  std::vector<MeshAxis> axes;
  int64_t rest = world.size();
  for (const char* name : {"a", "b"}) {
    if (const int64_t size = one_of<int64_t>({1, 2, 2, 2, 3});
        rest % size == 0 && rest > 1 && below(4) > 0) {
      axes.push_back({name, size});
      rest /= size;
    }
  }
  axes.push_back({"c", rest});
  return {world, axes};
}

Placements Draw::placements(const at::Tensor& tensor, const DeviceMesh& mesh) {
  using enum ReduceOp;
  const ReduceOp op = one_of({Sum, Sum, Sum, Avg, Max, Min, Product});
  Placements chosen;
  for (int64_t axis = 0; axis < mesh.ndim(); ++axis) {
    const int64_t kind = below(6);
    if (kind < 4 && tensor.dim() > 0) {
      const int64_t which = dim(tensor);
      const bool is_even = tensor.size(which) % 2 == 0;
      chosen.emplace_back(Shard(which, {is_even && below(4) == 0 ? 2 : 1, 1, flag()}));
    } else if (kind == 4 && tensor.is_floating_point()) {
      chosen.emplace_back(Partial(op));
    } else {
      chosen.emplace_back(Replicate());
    }
  }
  return chosen;
}

at::Tensor Draw::lay_out(const at::Tensor& tensor, const DeviceMesh& mesh) {
  const auto names = mesh.axis_names();
  const auto order = permutation(mesh.ndim());
  const auto part = one_of({mesh, mesh, mesh, mesh.flatten(), mesh[names[order[0]]],
                            mesh.ndim() > 1 ? mesh[{names[order[0]], names[order[1]]}] : mesh});
  if (flag() || tensor.dim() < 2) {
    return scatter_parts(tensor, part, placements(tensor, part));
  }
  const auto stored = tensor.detach().transpose(0, -1).contiguous();
  return scatter_parts(stored, part, placements(stored, part)).transpose(0, -1);
}

int64_t property_cases(int64_t quick) {
  const char* given = std::getenv("TESSERA_PROPERTY_CASES");
  return given != nullptr ? std::stoll(given) : quick;
}

int64_t property_seed() {
  const char* given = std::getenv("TESSERA_PROPERTY_SEED");
  return given != nullptr ? std::stoll(given) : 0;
}

}  // namespace tessera::testing
