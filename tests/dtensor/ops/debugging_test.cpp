#include "support/common.h"

namespace tessera::testing {

TEST_SUITE_BEGIN("debugging");

TEST_CASE("at least 1,200 overloads have a rule, every attention back end among them") {
  const auto ops = ops_with_rules();
  CHECK(ops.size() >= 1200);
  for (const std::string backend :
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"}) {
    CHECK_EQ(std::ranges::count(ops, "aten::_scaled_dot_product_" + backend), 1);
    CHECK_EQ(std::ranges::count(ops, "aten::_scaled_dot_product_" + backend + "_backward"), 1);
  }
}

TEST_CASE_RANKS("a tensor prints its layout and who holds what, with no communication", 4) {
  const auto mesh = plane_mesh(world);
  const auto blocks = distribute_tensor(counting({5, 4}), mesh, {Shard(0), Shard(1)});
  const CollectiveRecorder recorder;
  CHECK_EQ(c10::str(mesh), std::string("DeviceMesh(dp=2, tp=2)"));
  CHECK_EQ(to_string(Placements{Shard(1), Replicate(), Partial(ReduceOp::Max)}),
           std::string("[Shard(1), Replicate(), Partial(max)]"));
  CHECK_EQ(blocks.picture(), std::string("Float [5, 4] on dp: Shard(0), tp: Shard(1)\n"
                                         "       |    0:2 |    2:4 |\n"
                                         "   0:3 | rank 0 | rank 1 |\n"
                                         "   3:5 | rank 2 | rank 3 |\n"));
  CHECK_EQ(ones({1}, mesh["tp"], {Shard(0)}).picture(),
           std::string("Float [1] on tp: Shard(0)\nrank 0: [0:1]\nrank 1: [none]\nrank 2: "
                       "[0:1]\nrank 3: [none]\n"));
  if (world.rank() == 3) {
    CHECK_EQ(c10::str(blocks), c10::str(blocks.describe(), ", of which rank 3 holds [3:5, 2:4]:\n",
                                        counting({5, 4}).slice(0, 3).slice(1, 2)));
  }
  assert_throws([&] { std::ostringstream() << at::Tensor(blocks); }, {"full_tensor"});
  CHECK(recorder.collectives().empty());
}

TEST_CASE_RANKS("the recorder lists communication, and strict mode refuses what is unasked", 2) {
  const auto mesh = line_mesh(world);
  const auto rows = distribute_tensor(counting({4, 6}), mesh, {Shard(0)});
  const auto columns = rows.redistribute({Shard(1)});
  {
    const CollectiveRecorder outer;
    rows.cumsum(0);
    const CollectiveRecorder inner;
    rows.renorm(2, 0, 1);
    REQUIRE_EQ(outer.collectives().size(), 2);
    CHECK_EQ(inner.collectives().size(), 1);
    const auto& record = outer.collectives()[0];
    CHECK(record.kind == Collective::AllGather);
    CHECK_EQ(fmt::format("{} {} {}", record.axis, record.bytes, record.op),
             std::string("x 96 cumsum"));
    CHECK(outer.to_string().find("fallback") != std::string::npos);
  }
  {
    torch::nn::Module model;
    const nn::Linear head = model.register_module("head", nn::Linear(6, 2));
    parallelize_module(model, mesh, {{"head", RowwiseParallel()}});
    const CollectiveRecorder recorder;
    const StrictMode strict;
    head(columns);
    REQUIRE_EQ(recorder.count(Collective::AllReduce, "x"), 1);
    CHECK_EQ(recorder.collectives()[0].module, std::string("head"));
  }
  {
    const StrictMode strict;
    assert_throws([&] { rows.cumsum(0); },
                  {"strict mode", "cumsum", "[4, 6] on x: Shard(0)", "replicated"});
    assert_throws([&] { rows + columns; }, {"add.Tensor", "Shard(0)", "Shard(1)"});
    assert_throws([&] { rows.softmax(0); }, {"_softmax", "Partial"});
    assert_throws([&] { rows.renorm(2, 0, 1); }, {"renorm", "fallback", "Shard(0)"});
    assert_throws([&] { rows.redistribute({Replicate()}).renorm(2, 0, 1); },
                  {"renorm", "fallback"});
    assert_close(rows.redistribute({Shard(1)}) + columns, counting({4, 6}) * 2, kExact);
    CHECK_EQ(rows.cumsum(1).max().item<float>(), 123);

    // `Linear` adds its bias in place to the Partial product.
    auto product = columns.mm(columns.t());
    const CollectiveRecorder recorder;
    product += at::ones({4});
    CHECK(recorder.collectives().empty());
    assert_close(product, counting({4, 6}).mm(counting({4, 6}).t()) + 1, kExact);
  }
  CHECK_NOTHROW(rows.cumsum(0));
}

TEST_SUITE_END();

}  // namespace tessera::testing
