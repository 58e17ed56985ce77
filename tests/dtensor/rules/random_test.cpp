#include <future>
#include <numbers>

#include "support/common.h"

namespace tessera::testing {
namespace {

using Sampler = at::Tensor (*)(const at::Tensor& ones);

/// Each is given ones of shape [3, 2, 5, 4].
const std::map<std::string, Sampler> kSamplers{
    {"uniform_", [](const at::Tensor& x) { return x.uniform_(-1, 2); }},
    {"normal_", [](const at::Tensor& x) { return x.normal_(1, 2); }},
    {"normal_ on a view",
     [](const at::Tensor& x) { return x.transpose(0, 3).slice(0, 1, 4, 2).normal_(); }},
    {"normal", [](const at::Tensor& x) { return at::normal(x, x * 2); }},
    {"bernoulli_", [](const at::Tensor& x) { return x.bernoulli_(0.4); }},
    {"bernoulli", [](const at::Tensor& x) { return at::bernoulli(x / 3); }},
    {"exponential_", [](const at::Tensor& x) { return x.exponential_(2); }},
    {"log_normal_", [](const at::Tensor& x) { return x.log_normal_(); }},
    {"cauchy_", [](const at::Tensor& x) { return x.cauchy_(); }},
    {"geometric_", [](const at::Tensor& x) { return x.geometric_(0.3); }},
    {"random_", [](const at::Tensor& x) { return x.random_(3, 90); }},
    {"rand_like", [](const at::Tensor& x) { return at::rand_like(x, at::kBFloat16); }},
    {"randn_like", [](const at::Tensor& x) { return at::randn_like(x); }},
    {"randint_like", [](const at::Tensor& x) { return at::randint_like(x, 50); }},
    {"kaiming_uniform_", [](const at::Tensor& x) { return torch::nn::init::kaiming_uniform_(x); }},
    {"multinomial", [](const at::Tensor& x) { return x.reshape({6, 20}).multinomial(3); }},
    {"poisson", [](const at::Tensor& x) { return at::poisson(x * 4); }},
    {"rrelu", [](const at::Tensor& x) { return at::rrelu(-x, 0.1, 0.3, true); }},
    {"dropout", [](const at::Tensor& x) { return at::dropout(x, 0.5, true); }},
    {"native_dropout",
     [](const at::Tensor& x) { return std::get<0>(at::native_dropout(x, 0.5, true)); }},
    {"feature_dropout",
     [](const at::Tensor& x) { return at::feature_dropout(x.reshape({3, 10, 4}), 0.5, true); }},
    {"alpha_dropout", [](const at::Tensor& x) { return at::alpha_dropout(x, 0.5, true); }},
    {"attention dropout",
     [](const at::Tensor& x) {
       const auto values = x * counting(x.sizes()).sin();
       return at::scaled_dot_product_attention(values, values, values, {}, /*dropout_p=*/0.3);
     }},
};

/// The Kolmogorov-Smirnov statistic times the root of the count. Levels that are really uniform
/// exceed 1.95 once in a thousand times.
double distance_from_uniform(const at::Tensor& levels) {
  const auto sorted = std::get<0>(full_tensor(levels).to(at::kDouble).flatten().sort());
  const auto count = static_cast<double>(sorted.numel());
  const auto expected = (at::arange(sorted.numel(), at::kDouble) + 0.5) / count;
  return (sorted - expected).abs().max().item<double>() * std::sqrt(count);
}

/// In standard errors.
double correlation_between(const at::Tensor& left, const at::Tensor& right) {
  const auto both = at::stack({full_tensor(left).flatten(), full_tensor(right).flatten()});
  return std::abs(at::corrcoef(both)[0][1].item<double>()) * std::sqrt(left.numel());
}

/// In standard errors, how far the share of true values is from `chance`.
double distance_from_chance(const at::Tensor& flags, double chance) {
  const auto count = static_cast<double>(flags.numel());
  return std::abs(flags.sum().item<double>() - chance * count) /
         std::sqrt(chance * (1 - chance) * count);
}

}  // namespace

TEST_SUITE_BEGIN("randomness");

TEST_CASE_RANKS("random ops give the same values on every mesh", 4) {
  const DeviceMesh alone(world, {{"x", 1}}, {world.rank()});
  const auto plane = plane_mesh(world);
  const std::vector<std::pair<DeviceMesh, Placements>> layouts{{line_mesh(world), {Shard(0)}},
                                                               {line_mesh(world), {Shard(3)}},
                                                               {plane, {Shard(0), Shard(1)}},
                                                               {plane, {Shard(2), Shard(2)}},
                                                               {plane, {Partial(), Replicate()}}};
  for (const auto& [name, sample] : kSamplers) {
    manual_seed(5);
    const auto draw_alone = [&] {
      return full_tensor(sample(ones({3, 2, 5, 4}, alone, {Replicate()})));
    };
    const auto first = draw_alone();
    const auto second = draw_alone();
    INFO(name);
    CHECK_FALSE(first.equal(second));
    for (const auto& [mesh, placements] : layouts) {
      INFO(to_string(placements));
      torch::manual_seed(5);
      assert_close(sample(ones({3, 2, 5, 4}, mesh, placements)), first);
      assert_close(sample(ones({3, 2, 5, 4}, mesh, placements)), second);
    }
  }

  const auto gradient_on = [](const DeviceMesh& mesh, const Placements& placements) {
    manual_seed(6);
    const auto input = randn({3, 2, 5, 4}, mesh, placements, at::requires_grad());
    backward_from(at::dropout(kSamplers.at("attention dropout")(input), 0.2, true));
    return full_tensor(input.grad());
  };
  for (const auto& [mesh, placements] : layouts) {
    assert_close(gradient_on(mesh, placements), gradient_on(alone, {Replicate()}));
  }
  assert_throws(
      [&] { ones({2}, alone, {Replicate()}).normal_(0, 1, at::detail::getDefaultCPUGenerator()); },
      {"generator", "manual_seed"});
}

TEST_CASE_RANKS("random values have the right distribution and are independent", 2) {
  const auto mesh = line_mesh(world);
  const auto blank = [&] { return ones({200, 100}, mesh, {Shard(0)}); };
  const auto normal_level = [](const at::Tensor& value) {
    return (1 + (value / std::numbers::sqrt2).erf()) / 2;
  };
  const auto first = rand({200, 100}, mesh, {Shard(0)});
  CHECK(distance_from_uniform(first) < 1.95);
  CHECK(distance_from_uniform((blank().uniform_(-1, 3) + 1) / 4) < 1.95);
  CHECK(distance_from_uniform(normal_level(randn({200, 100}, mesh, {Shard(1)}))) < 1.95);
  CHECK(distance_from_uniform(normal_level((blank().normal_(2, 3) - 2) / 3)) < 1.95);
  CHECK(distance_from_uniform(normal_level((blank().log_normal_(1, 2).log() - 1) / 2)) < 1.95);
  CHECK(distance_from_uniform((blank().exponential_(3) * -3).exp()) < 1.95);
  CHECK(distance_from_uniform(((blank().cauchy_(1, 2) - 1) / 2).atan() / std::numbers::pi + 0.5) <
        1.95);
  CHECK(distance_from_uniform(first * 0.97) > 1.95);
  CHECK(distance_from_chance(blank().geometric_(0.3).eq(2), 0.7 * 0.3) < 4);
  CHECK(distance_from_chance(blank().random_(2, 7).eq(6), 0.2) < 4);
  CHECK(distance_from_chance(at::bernoulli(blank() * 0.2).eq(1), 0.2) < 4);
  CHECK(at::rand_like(first, at::kBFloat16).max().item<float>() < 1);

  CHECK(correlation_between(first.slice(0, 0, 100), first.slice(0, 100)) < 4);
  CHECK(correlation_between(first.slice(1, 1), first.slice(1, 0, -1)) < 4);
  CHECK(correlation_between(at::rand_like(first), at::rand_like(first)) < 4);
  manual_seed(1);
  CHECK(correlation_between(first, at::rand_like(first)) < 4);

  const auto dropped = at::dropout(blank(), 0.75, true);
  CHECK(distance_from_chance(dropped.eq(4), 0.25) < 4);
  CHECK((dropped.eq(4) | dropped.eq(0)).all().item<bool>());

  // With equal scores and the identity for values, attention returns its own weights.
  const auto queries = zeros({16, 4, 16, 16}, mesh, {Shard(1)});
  const auto weights =
      at::scaled_dot_product_attention(queries, queries, queries + at::eye(16), {}, 0.5);
  CHECK(distance_from_chance(weights.eq(0), 0.5) < 4);
  CHECK((weights.eq(0) | weights.eq(2.0 / 16)).all().item<bool>());
  CHECK(correlation_between(weights.slice(1, 0, 2), weights.slice(1, 2)) < 4);

  // Processes start with seeds of their own, and a world makes them agree.
  at::manual_seed(100 + world.rank());
  const auto reseeded = line_mesh(World::from_environment({.device = at::kCPU, .threads = 1}));
  CHECK_NOTHROW(distribute_tensor(at::randn({8}), reseeded, {Shard(0)}));
  CHECK_NOTHROW(
      distribute_tensor(randn({8}, reseeded, {Replicate()}).to_local(), reseeded, {Shard(0)}));
}

TEST_CASE_RANKS("random integers have random low bits, however large they are", 2) {
  const at::Tensor ids = zeros({4096}, line_mesh(world), {Shard(0)}, at::kLong);
  constexpr int64_t kLarge = int64_t{1} << 60;
  for (const auto& [from, to] :
       {std::pair(int64_t{0}, INT64_MAX), {INT64_MIN, INT64_MAX}, {kLarge, kLarge + 16}}) {
    const auto drawn = full_tensor(at::randint_like(ids, from, to));
    CHECK((drawn.ge(from) & drawn.lt(to)).all().item<bool>());
    CHECK(distance_from_chance(drawn.remainder(16).eq(5), 1.0 / 16) < 4);
    CHECK(distance_from_chance(drawn.lt(from / 2 + to / 2), 0.5) < 4);
  }
}

TEST_CASE_RANKS("rounding to a narrow type never gives the upper bound", 2) {
  const auto blank = [&] { return zeros({8192}, line_mesh(world), {Shard(0)}, at::kBFloat16); };
  CHECK_EQ(blank().uniform_(1, 2).max().item<float>(), 2 - 1.0 / 128);
  CHECK_EQ(blank().uniform_(-2, -1).max().item<float>(), -1 - 1.0 / 128);
  CHECK_EQ(blank().uniform_(3, 3).min().item<float>(), 3);
  CHECK_EQ(at::randint_like(blank(), 1024).max().item<float>(), 1020);
  CHECK_EQ(at::randint_like(blank(), 257).max().item<float>(), 256);
}

TEST_CASE_RANKS("a draw on another thread does not advance this thread's RandomStream", 2) {
  const auto draw = [mesh = line_mesh(world)] { return rand({6}, mesh, {Shard(0)}); };
  const auto first = [&] {
    const RandomStream stream("layer");
    return draw();
  }();
  const RandomStream stream("layer");
  std::async(std::launch::async, draw).get();
  assert_close(draw(), first.full_tensor(), kExact);
}

TEST_CASE_RANKS("samplers refuse on every rank what LibTorch refuses", 2) {
  const auto with_last = [&](float value) {
    return distribute_tensor(at::tensor({0.5F, value}), line_mesh(world), {Shard(0)});
  };
  for (const float wrong : {NAN, -0.1F}) {
    assert_throws([&] { at::bernoulli(with_last(wrong)); }, {"between 0 and 1"});
    assert_throws([&] { at::normal(with_last(0), with_last(wrong)); }, {"no std may be"});
  }
  assert_throws([&] { at::randint_like(with_last(0), 300, at::kByte); },
                {"past the range of Byte"});
  assert_throws([&] { at::randint_like(with_last(0), -5, 5, at::kByte); },
                {"past the range of Byte"});
  assert_throws([&] { at::randint_like(with_last(0), 100000, at::kHalf); },
                {"past the range of Half"});
}

TEST_SUITE_END();

}  // namespace tessera::testing
