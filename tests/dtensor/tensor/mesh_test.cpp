#include "support/common.h"

namespace tessera::testing {

using RankList = std::vector<int64_t>;

TEST_CASE_RANKS("a mesh is sliced by one name or several, and flattened", 4) {
  const int64_t rank = world.rank();
  const DeviceMesh mesh(world, {{"outer", 2}, {"single", 1}, {"inner", 2}});
  CHECK(mesh.to_string() == "DeviceMesh(outer=2, single=1, inner=2)");
  CHECK(mesh.ndim() == 3);
  CHECK(mesh.size() == 4);
  CHECK(mesh.local_rank("outer") == rank / 2);
  CHECK(mesh["inner"].ranks() == RankList{rank / 2 * 2, rank / 2 * 2 + 1});
  CHECK(mesh["outer"].ranks() == RankList{rank % 2, rank % 2 + 2});
  CHECK(mesh["single"].ranks() == RankList{rank});
  const auto turned = mesh[{"inner", "outer"}];
  CHECK(turned.ranks() == RankList{0, 2, 1, 3});
  CHECK(turned["outer"] == mesh["outer"]);
  CHECK(mesh["inner"] != mesh["outer"]);
  CHECK(turned.flatten().to_string() == "DeviceMesh(inner_outer=4)");
  CHECK(turned.flatten("all").local_rank("all") == rank % 2 * 2 + rank / 2);

  // Collectives run along exactly the ranks of a slice.
  for (const auto& line : {mesh["inner"], mesh["outer"], mesh["single"], turned.flatten()}) {
    INFO(line.to_string());
    const auto own = DistributedTensor::from_local(torch::full({1}, rank, at::kLong), line,
                                                   {Shard(0)}, {.check = false});
    assert_close(own.full_tensor(), torch::tensor(line.ranks()), kExact);
  }

  const DeviceMesh pair(world, {{"x", 2}}, {3, 1});
  CHECK(pair.contains_this_rank() == (rank % 2 == 1));
  CHECK(pair.ranks() == RankList{3, 1});
  CHECK(ParallelDims{.dp_shard = 2, .tp = 2}.build_mesh(world).to_string() ==
        "DeviceMesh(dp_replicate=1, dp_shard=2, tp=2)");
  assert_throws([&] { ParallelDims{.dp_shard = 3, .tp = 2}.build_mesh(world); },
                {"dp_shard 3 x tp 2", "needs 6 ranks", "there are 4"});
  assert_throws([&] { mesh["tp"]; }, {"no axis \"tp\"", "outer"});
  assert_throws([&] { mesh[{"inner", "inner"}]; }, {"named twice"});
  assert_throws([&] { DeviceMesh(world, {{"x", 2}, {"x", 2}}); }, {"a name of its own"});
  assert_throws([&] { DeviceMesh(world, {{"x", -2}, {"y", -2}}); }, {"must be positive"});
  assert_throws([&] { DeviceMesh(world, {{"x", 2}}, {1, 1}); }, {"rank 1 is used twice"});
  assert_throws([&] { DeviceMesh(world, {{"x", 2}}, {1, 4}); }, {"no rank 4"});
}

TEST_CASE("a program that no launcher started is a world of one") {
  const auto world = World::from_environment({.device = at::kCPU});
  CHECK(world.rank() == 0);
  CHECK(world.size() == 1);
  CHECK(world.backend() == "none");
  CHECK_NOTHROW(world.barrier());
  assert_throws([] { World::from_environment({.timeout = {}}); }, {"timeout"});
  assert_throws([] { World::from_environment({.backend = BackendKind::Nccl, .device = at::kCPU}); },
                {"nccl", "cuda"});
}

}  // namespace tessera::testing
