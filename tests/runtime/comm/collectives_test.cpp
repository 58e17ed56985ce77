#include <future>
#include <set>

#include <sched.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tessera/runtime/comm/c10d_backend.h>
#include <tessera/runtime/comm/world_state.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

using detail::Backend;
using detail::Call;
using detail::Message;

at::Device device_under_test = at::kCPU;

/// Small whole numbers, so that every dtype holds their sums and products exactly.
at::Tensor part_of(int64_t from, int64_t to, int64_t rows, at::ScalarType dtype) {
  return (counting({rows, 3}) * (from + 1) + from + 2 * to)
      .remainder(4)
      .to(device_under_test, dtype);
}

/// Room for `rows` x 3 elements, which are not adjacent if `has_gaps`.
at::Tensor room_for(int64_t rows, at::ScalarType dtype, bool has_gaps) {
  return torch::full({rows, has_gaps ? 5 : 3}, 9, at::dtype(dtype).device(device_under_test))
      .narrow(1, 0, 3);
}

at::Tensor reduction_of(int64_t members, int64_t to, int64_t rows, const Call& call) {
  auto total = part_of(0, to, rows, call.dtype);
  for (int64_t from = 1; from < members; ++from) {
    const auto next = part_of(from, to, rows, call.dtype);
    total = call.op == ReduceOp::Sum       ? total + next
            : call.op == ReduceOp::Product ? total * next
            : call.op == ReduceOp::Max     ? total.maximum(next)
                                           : total.minimum(next);
  }
  return total;
}

void complete(const detail::Completion& finish) {
  if (finish) {
    finish();
  }
}

/// All four collectives. Member 1's parts are empty, and the others' uneven.
void check_collectives(Backend& backend, const World& world, const Call& call, int64_t rows,
                       bool has_gaps) {
  INFO(rows, " rows of ", call.dtype, ", ", to_string(call.op), ", gaps ", has_gaps);
  const int64_t self = world.rank();
  const auto rows_of = [&](int64_t member) { return member == 1 ? 0 : rows + member; };
  const auto room = [&](int64_t count) { return room_for(count, call.dtype, has_gaps); };
  const auto part = [&](int64_t to, int64_t count) {
    return room(count).copy_(part_of(self, to, count, call.dtype));
  };
  const auto in_place = part(0, rows);
  const Message halves = in_place.tensor_split(2);
  complete(backend.all_reduce(call, halves, halves));
  CHECK(in_place.equal(reduction_of(world.size(), 0, rows, call)));

  std::vector<Message> dealt;
  std::vector<Message> gathered;
  std::vector<Message> swapped;
  for (int64_t member = 0; member < world.size(); ++member) {
    dealt.push_back({part(member, rows_of(member))});
    gathered.push_back({room(rows_of(member))});
    swapped.push_back({room(rows_of(self))});
  }
  const auto scattered = room(rows_of(self));
  const Message own{part(0, rows_of(self))};
  // All three are started before any is finished, and they are finished in reverse.
  const auto scatter = backend.reduce_scatter(call, dealt, {scattered});
  const auto gather = backend.all_gather(call, own, gathered);
  complete(backend.all_to_all(call, dealt, swapped));
  complete(gather);
  complete(scatter);
  CHECK(scattered.equal(reduction_of(world.size(), self, rows_of(self), call)));
  for (int64_t member = 0; member < world.size(); ++member) {
    CHECK(gathered[member][0].equal(part_of(member, 0, rows_of(member), call.dtype)));
    CHECK(swapped[member][0].equal(part_of(member, self, rows_of(self), call.dtype)));
  }
}

/// Equal parts of one tensor, which a backend may use in place, or copy all at once.
void check_even_parts(Backend& backend, const World& world, int64_t dim, int64_t tensors) {
  INFO(tensors, " tensors, cut along dim ", dim);
  const int64_t members = world.size();
  const auto whole = counting({4 * members, 4 * members}).to(device_under_test);
  const auto own = [&](const at::Tensor& tensor) {
    return tensor.chunk(members, dim)[world.rank()];
  };
  std::vector<Message> dealt(members);
  std::vector<Message> gathered(members);
  Message sums;
  Tensors results;
  for (int64_t index = 0; index < tensors; ++index) {
    results.push_back(torch::empty_like(whole));
    sums.push_back(own(whole).clone().contiguous());
    const auto parts = (whole + index).chunk(members, dim);
    for (int64_t member = 0; member < members; ++member) {
      dealt[member].push_back(parts[member]);
      gathered[member].push_back(results.back().chunk(members, dim)[member]);
    }
  }
  complete(backend.reduce_scatter({.dtype = at::kFloat}, dealt, sums));
  complete(backend.all_gather({.dtype = at::kFloat}, sums, gathered));
  for (int64_t index = 0; index < tensors; ++index) {
    CHECK(results[index].equal((whole + index) * members));
  }
}

void check_backend(Backend& backend, const World& world) {
  for (const int64_t dim : {0, 1}) {
    check_even_parts(backend, world, dim, 1);
    check_even_parts(backend, world, dim, 3);
  }
  for (const auto dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kShort,
                           at::kByte, at::kBool, at::kComplexFloat}) {
    for (const auto op : {ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min}) {
      if (dtype != at::kComplexFloat || op == ReduceOp::Sum || op == ReduceOp::Product) {
        check_collectives(backend, world, {.op = op, .dtype = dtype}, 5, op == ReduceOp::Product);
      }
    }
  }
  for (const int64_t rows : {0, 1, 700, 100001}) {
    for (const bool has_gaps : {false, true}) {
      check_collectives(backend, world, {.dtype = at::kFloat}, rows, has_gaps);
    }
  }
  for (const auto op : {ReduceOp::Max, ReduceOp::Min}) {
    auto values = torch::ones({world.size()}, device_under_test);
    values[world.rank()] = NAN;
    complete(backend.all_reduce({.op = op, .dtype = at::kFloat}, {values}, {values}));
    CHECK(values.isnan().all().item<bool>());
  }
}

detail::Membership membership(const World& world, const std::string& key) {
  return {detail::everyone_in(world).ranks(), world.rank(),      key,
          std::chrono::seconds(60),           /*is_link=*/false, &detail::job_transport()};
}

}  // namespace

TEST_CASE_RANKS("every backend is exact for all dtypes, reductions, sizes and strides", 2, 3) {
  std::string obstacle;
  const auto shm = make_shm_backend(membership(world, "first"), obstacle);
  REQUIRE_MESSAGE(shm != nullptr, obstacle);
  const auto gloo = make_gloo_backend(membership(world, "second"));
  // NCCL's adapter, over the one c10d backend that needs no GPU.
  const auto third = membership(world, "third");
  const auto adapted = adapt_c10d(connect_gloo(third), third, at::kCPU, *shm);
  for (auto* backend : {shm.get(), gloo.get(), adapted.get()}) {
    INFO((backend == adapted.get() ? "the adapter" : backend->name()));
    check_backend(*backend, world);
  }
  const auto one = torch::ones({1});
  assert_throws(
      [&] { adapted->all_reduce({.dtype = at::kFloat, .bytes = world.rank()}, {one}, {one}); },
      {"ranks disagree"});

  // Large enough to be written past the cache, in rows that start anywhere in a cache line. Over
  // Gloo, member 0's part ends just within a round, and the last member's just beyond.
  for (auto* backend : {shm.get(), gloo.get()}) {
    check_collectives(*backend, world, {.dtype = at::kFloat}, 349525, /*has_gaps=*/false);
    check_collectives(*backend, world, {.dtype = at::kDouble}, 530001, /*has_gaps=*/true);
    check_collectives(*backend, world, {.dtype = at::kBFloat16}, 180001, /*has_gaps=*/false);
    check_collectives(*backend, world, {.op = ReduceOp::Max, .dtype = at::kInt}, 90001,
                      /*has_gaps=*/false);
  }

  // Sums that round are the same, to the bit, over shared memory and over Gloo.
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const auto noise_of = [&](int64_t rank) {
      return (counting({100003}) * (rank + 1)).sin().to(dtype);
    };
    const auto noise = noise_of(world.rank());
    const auto expected = torch::zeros(noise.sizes());
    for (int64_t rank = 0; rank < world.size(); ++rank) {
      expected.add_(noise_of(rank));
    }
    const auto first = torch::empty_like(noise);
    const auto second = torch::empty_like(noise);
    complete(shm->all_reduce({.dtype = dtype}, {noise}, {first}));
    complete(gloo->all_reduce({.dtype = dtype}, {noise}, {second}));
    CHECK(first.equal(second));
    CHECK(first.equal(expected.to(dtype)));
  }
  world.barrier();
}

TEST_CASE_RANKS("Gloo's threads do not preempt others, and the program's are left alone", 2) {
  const int before = sched_getscheduler(0);
  const auto threads = [] {
    std::set<pid_t> ids;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
      ids.insert(std::stoi(entry.path().filename()));
    }
    return ids;
  };
  const auto members = membership(world, "polite");
  const auto earlier = threads();
  const auto gloo = make_gloo_backend(members);
  auto started = threads();
  std::erase_if(started, [&](pid_t id) { return earlier.contains(id); });
  CHECK(started.size() >= 2);
  for (const pid_t id : started) {
    CHECK(sched_getscheduler(id) == (before == SCHED_OTHER ? SCHED_BATCH : before));
  }
  CHECK(sched_getscheduler(0) == before);
  world.barrier();
}

TEST_CASE_RANKS("between hosts, a repeated NCCL call is launched while it is compared", 2) {
  const auto host = make_gloo_backend(membership(world, "hosts"));
  const auto members = membership(world, "gpus");
  const auto adapted = adapt_c10d(connect_gloo(members), members, at::kCPU, *host);
  const auto sum = torch::empty({4});
  const auto start = [&](int64_t tag) {
    return adapted->all_reduce({.dtype = at::kFloat, .tag = static_cast<uint64_t>(tag)},
                               {counting({4})}, {sum});
  };
  // A new call is compared first, so the communicator survives a disagreement.
  assert_throws([&] { start(world.rank()); }, {"ranks disagree"});
  start(0)();
  start(1)();
  // Rank 1 does not begin until rank 0's launch has returned.
  const auto early = world.rank() == 0 ? start(0) : nullptr;
  world.barrier();
  (early ? early : start(0))();
  assert_close(sum, 2 * counting({4}), kExact);
  assert_throws(start(world.rank()), {"ranks disagree"});
  assert_throws([&] { start(0); }, {"ranks disagree"});
}

TEST_SUITE("backends, on any device") {
  TEST_CASE_RANKS("NCCL's adapter is exact on the world's device, on one rank too", 1, 2) {
    device_under_test = world.device();
    const auto members = membership(world, "device");
    const auto host = make_gloo_backend(membership(world, "host"));
    if (world.device().is_cpu()) {
      check_backend(*adapt_c10d(connect_gloo(members), members, at::kCPU, *host), world);
    } else if (world.backend() != "gloo") {
      check_backend(*make_nccl_backend(members, world.device(), *host), world);
    } else {
      check_backend(*host, world);
    }
  }

  TEST_CASE_RANKS("two members send each other pieces of any dtype and strides at once", 2) {
    const auto device = world.device();
    const int64_t peer = 1 - world.rank();
    // The second is longer than one round of any backend.
    const auto message_of = [&](int64_t rank) {
      return Message{(counting({3, 1 + rank}) > 1).to(device),
                     (counting({300'000 + rank, 3}) + rank).to(device).narrow(1, 0, 2)};
    };
    const Message received{at::empty({3, 1 + peer}, at::dtype(at::kBool).device(device)),
                           at::empty({300'000 + peer, 3}, device).narrow(1, 1, 2)};
    auto& group = detail::everyone_in(world);
    group.connect(device);
    group.send_receive({{peer, message_of(world.rank())}}, {{peer, received}})();
    for (size_t piece = 0; piece < received.size(); ++piece) {
      assert_close(received[piece], message_of(peer)[piece], kExact);
    }
    if (std::getenv("TESSERA_TEST_SIMULATES_GPUS") != nullptr && group.uses_nccl(device)) {
      const auto send = [&] { group.send_receive({{peer, received}}, {})(); };
      assert_throws([&] { std::async(std::launch::async, send).get(); }, {"second thread"});
    }
  }
}

TEST_SUITE("groups, also over gloo") {
  TEST_CASE_RANKS("a group averages, counts, remembers, and serves several threads", 2) {
    auto& group = detail::everyone_in(world);
    const CollectiveRecorder recorder;
    const auto mean = torch::empty({2, 2});
    const auto own = counting({2, 2}) * world.rank();
    for (int count = 0; count < 40; ++count) {
      group.all_reduce({.axis = "x", .op = ReduceOp::Avg}, {own.t()}, {mean})();
    }
    assert_close(mean, counting({2, 2}).t() / 2, kExact);
    CHECK(recorder.count(Collective::AllReduce, "x") == 40);
    const auto history = last_collectives();
    REQUIRE(history.size() == 32);
    CHECK(history.front() == "#9 all_reduce(sum) of 16 bytes of Float [2, 2] along x in user code");
    CHECK(history.back().starts_with("#40 "));

    const auto narrow = torch::empty({1}, at::kFloat8_e4m3fn);
    assert_throws([&] { group.all_reduce({}, {narrow}, {narrow})(); }, {"Float8_e4m3fn"});

    // The ranks connect two groups in opposite orders, which works only if threads do not block
    // each other.
    const auto kind = world.backend() == "gloo" ? BackendKind::Gloo : BackendKind::Auto;
    const auto use_group = [&](int64_t which) {
      detail::Group link(membership(world, fmt::format("link{}", which)), kind);
      return link.share({10 * which + world.rank()});
    };
    auto background = std::async(std::launch::async, use_group, world.rank());
    CHECK(use_group(1 - world.rank())[1][0] == 11 - 10 * world.rank());
    CHECK(background.get()[0][0] == 10 * world.rank());
  }
}

}  // namespace tessera::testing
