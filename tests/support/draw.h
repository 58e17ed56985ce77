#pragma once

#include <random>

#include "support/common.h"

namespace tessera::testing {

/// Seeded choices that are the same on every rank.
class Draw {
 public:
  explicit Draw(uint64_t seed) : engine_(seed) {}

  int64_t below(int64_t limit) {
    return static_cast<int64_t>(engine_() % std::max<int64_t>(limit, 1));
  }
  int64_t between(int64_t least, int64_t most) { return least + below(most - least + 1); }
  bool flag() { return below(2) == 0; }
  template <typename Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[below(std::ssize(values))];
  }

  /// Mostly 1 to 5, and sometimes 0.
  int64_t size() { return below(12) == 0 ? 0 : between(1, 5); }
  std::vector<int64_t> shape(int64_t ndim);
  /// Some shape that broadcasts to `sizes`.
  std::vector<int64_t> broadcastable(std::vector<int64_t> sizes);
  /// Some shape with as many elements as `tensor`.
  std::vector<int64_t> reshaping(const at::Tensor& tensor);
  int64_t dim(const at::Tensor& tensor) {
    return below(tensor.dim()) - (flag() ? tensor.dim() : 0);
  }
  /// At least one, if there is any.
  std::vector<int64_t> dims(const at::Tensor& tensor);
  std::vector<int64_t> permutation(int64_t size);

  at::Tensor integers(at::IntArrayRef sizes, int64_t least, int64_t most);
  /// Multiples of 1/16 that are not zero, so that sums are exact and ties are common.
  at::Tensor reals(at::IntArrayRef sizes);

  /// A mesh of one to three axes over the whole world.
  DeviceMesh mesh(const World& world);
  Placements placements(const at::Tensor& tensor, const DeviceMesh& mesh);
  /// The tensor with some layout on `mesh`, a slice or a reordering of it, perhaps not contiguous.
  at::Tensor lay_out(const at::Tensor& tensor, const DeviceMesh& mesh);

 private:
  std::mt19937_64 engine_;
};

/// `quick`, or TESSERA_PROPERTY_CASES if that is set.
int64_t property_cases(int64_t quick);
/// TESSERA_PROPERTY_SEED, or 0.
int64_t property_seed();

}  // namespace tessera::testing
