// A multi-rank suite in a user's own project.

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <ATen/ATen.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/testing/assertions.h>
#include <tessera/testing/ranks.h>

TEST_CASE_RANKS("a product of shards is the product of the whole", 2, 3) {
  const tessera::DeviceMesh mesh(world, {{"tp", world.size()}});
  const auto matrix = at::randn({5, 4});
  const auto rows = tessera::distribute_tensor(matrix, mesh, {tessera::Shard(0)});
  tessera::testing::assert_close(rows.t().mm(rows), matrix.t().mm(matrix));
}
