#include <numbers>

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>
#include <c10/util/BFloat16-math.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/memory_meter.h>

namespace tessera::detail {
namespace {

// With these, one formula serves numbers and tensors.
using std::ceil;
using std::floor;
using std::log;
using std::tan;

using Distribution = Quantile (*)(const OpCall& call);

double positive(const OpCall& call, const char* name, bool allow_zero = false) {
  const double value = call[name].toDouble();
  TESSERA_CHECK(value > 0 || (allow_zero && value == 0), "{}: {} must be positive, not {}.",
                call.schema().name(), name, value);
  return value;
}

double probability(const OpCall& call) {
  const double chance = call["p"].toDouble();
  TESSERA_CHECK(chance >= 0 && chance <= 1, "{}: p must be between 0 and 1, not {}.",
                call.schema().name(), chance);
  return chance;
}

struct Range {
  int digits;
  double lowest;
  double highest;
};

Range range_of(const OpCall& call) {
  return AT_DISPATCH_ALL_TYPES_AND3(
      at::kBool, at::kHalf, at::kBFloat16, call.tensor().scalar_type(), "sampling", [] {
        using Limits = std::numeric_limits<scalar_t>;
        return Range{Limits::digits, static_cast<double>(Limits::lowest()),
                     static_cast<double>(Limits::max())};
      });
}

/// The last value of the floating dtype before `to`, unless the range is empty.
double last_below(const OpCall& call, double from, double to) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, call.tensor().scalar_type(), "uniform_", [&] {
        const auto nearest = static_cast<scalar_t>(to);
        return static_cast<double>(static_cast<double>(nearest) < to
                                       ? nearest
                                       : std::nextafter(nearest, static_cast<scalar_t>(from)));
      });
}

/// Keeps rounding to a floating dtype from reaching `to`.
Quantile below(const OpCall& call, double from, double to, const Quantile& inner) {
  const double top = last_below(call, from, to);
  return {[=](double level) { return std::min(inner.of_number(level), top); },
          [=](const at::Tensor& levels) { return inner.of_tensor(levels).clamp_max(top); }};
}

Quantile uniform(const OpCall& call) {
  const double from = call["from"].toDouble();
  const double to = call["to"].toDouble();
  TESSERA_CHECK(from <= to, "uniform_: from ({}) must not exceed to ({}).", from, to);
  // Round the uniform draw down to the dtype's precision, so that all values are equally likely.
  const double steps = std::ldexp(1.0, range_of(call).digits);
  auto quantile = below(call, from, to, Quantile::of([=](const auto& level) {
                          return from + (to - from) * floor(level * steps) / steps;
                        }));
  quantile.formula = {.kind = Formula::Kind::Uniform,
                      .shift = from,
                      .scale = to - from,
                      .steps = steps,
                      .top = last_below(call, from, to)};
  return quantile;
}

Quantile normal(const OpCall& call) {
  return normal_quantile(call["mean"].toDouble(), positive(call, "std", true));
}

Quantile log_normal(const OpCall& call) {
  const auto inner = normal(call);
  return {[=](double level) { return std::exp(inner.of_number(level)); },
          [=](const at::Tensor& levels) { return inner.of_tensor(levels).exp(); }};
}

Quantile exponential(const OpCall& call) {
  return Quantile::of(
      [rate = positive(call, "lambd")](const auto& level) { return -log(level) / rate; });
}

Quantile cauchy(const OpCall& call) {
  const double median = call["median"].toDouble();
  return Quantile::of([median, width = positive(call, "sigma")](const auto& level) {
    return median + width * tan(std::numbers::pi * (level - 0.5));
  });
}

Quantile geometric(const OpCall& call) {
  return Quantile::of([miss = std::log1p(-probability(call))](const auto& level) {
    return ceil(log(level) / miss);
  });
}

Quantile bernoulli(const OpCall& call) {
  return bernoulli_quantile(probability(call));
}

Quantile integers(const OpCall& call) {
  const auto range = range_of(call);
  const auto from = static_cast<double>(call.has("from") ? call["from"].toInt() : 0);
  const double to = call.has("to") ? static_cast<double>(call["to"].toInt())
                                   : std::ldexp(1.0, std::min(range.digits, 52));
  TESSERA_CHECK(from < to, "random_: from ({}) must be below to ({}).", from, to);
  TESSERA_CHECK(from >= range.lowest && to - 1 <= range.highest,
                "random_: from ({}) or to ({}) is past the range of {}.", from, to,
                c10::toString(call.tensor().scalar_type()));
  const auto whole =
      Quantile::of([=](const auto& level) { return from + floor(level * (to - from)); });
  const bool rounds =
      call.tensor().is_floating_point() && std::max(-from, to) > std::ldexp(1.0, range.digits);
  return rounds ? below(call, from, to, whole) : whole;
}

/// The Philox key of the next random tensor, and the offset of this micro-batch's elements in it.
std::pair<uint64_t, int64_t> next_field(int64_t elements) {
  const uint64_t key = next_random_key();
  const auto [first, samples] = random_state().part;
  if (samples == 0) {
    return {key, 0};
  }
  // Micro-batches share a key only if their samples are equally large, or their ranges of random
  // values would overlap.
  const int64_t each = elements / samples;
  if (elements % samples != 0) {
    return {first == 0 ? key : mix(~key, first), 0};
  }
  return {random_state().always_has_part ? mix(key, each) : key, each * first};
}

/// An op that overwrites `self` with samples. Its functional twin does so to a new tensor.
RuleFunction sampling(Distribution distribution) {
  return [distribution](const OpCall& call) {
    refuse_generator(call);
    return Rule("*->*").keeps_memory_order().locally([distribution](OpCall& local) {
      const auto self =
          local.schema().is_mutable() ? local.tensor() : at::empty_like(local.tensor());
      const auto& sizes = global_sizes(local, "self");
      const auto [key, offset] = next_field(product(sizes));
      fill_random(self, held_region(local, "self"), sizes, key, offset, distribution(local));
      local.finish({self});
    });
  };
}

/// An op that is made of the samplers above.
RuleFunction drawing(Tensors (*draw)(const OpCall& call)) {
  return [draw](const OpCall& call) {
    refuse_generator(call);
    return Rule::composed([draw](OpCall& global, Rule::Reduce) { return draw(global); })
        .keeps_memory_order();
  };
}

at::Tensor blank_like(const OpCall& call) {
  const auto self = call.tensor();
  return at::empty_like(self, call.has("dtype") ? call["dtype"].toScalarType() : self.scalar_type(),
                        std::nullopt, call["device"].toOptional<at::Device>(), std::nullopt,
                        call["memory_format"].toOptional<at::MemoryFormat>());
}

/// The samplers work in double, which holds integers up to this exactly.
constexpr int64_t kLargestExact = int64_t{1} << 52;

bool has_large_bounds(const OpCall& call) {
  const auto is_large = [&](const char* name) {
    return call.has(name) &&
           (call[name].toInt() > kLargestExact || call[name].toInt() < -kLargestExact);
  };
  return call.tensor().scalar_type() == at::kLong && call.has("to") &&
         (is_large("from") || is_large("to"));
}

/// Draws integers from a range too wide for a double, as a block and an offset within it. The last,
/// incomplete block is never drawn, which is under 2^-36 of the range.
Tensors large_integers(const OpCall& call) {
  const int64_t from = call.has("from") ? call["from"].toInt() : 0;
  const int64_t to = call["to"].toInt();
  TESSERA_CHECK(from < to, "random_: from ({}) must be below to ({}).", from, to);
  const uint64_t range = static_cast<uint64_t>(to) - static_cast<uint64_t>(from);
  const int64_t block = range > kLargestExact ? 1 << 16 : 1;
  const auto draw = [&](uint64_t limit) {
    return at::empty_like(call.tensor()).random_(static_cast<int64_t>(limit));
  };
  const auto starts = draw(range / block) * block + from;
  return {starts + draw(block)};
}

/// Checks that all values lie in [0, most]. On a GPU the check is asynchronous, so that the host
/// does not wait. A dry run has no values to check.
void check_between(const at::Tensor& values, double most, std::string_view problem) {
  if (skips_values) {
    return;
  }
  const auto is_valid = (values.ge(0) & values.le(most)).all();
  if (values.is_cpu()) {
    TESSERA_CHECK(is_valid.item<bool>(), "{}", problem);
  } else {
    at::_assert_async(is_valid, problem);
  }
}

Tensors bernoulli_of_tensor(const OpCall& call) {
  const auto self = call.tensor();
  const auto chances = call.has("p") ? call.tensor("p") : self;
  check_between(chances, 1, "bernoulli: every chance must be between 0 and 1.");
  // The draw must be distributed even where only the chances are.
  const auto levels = at::empty_like(self + chances, at::kDouble).uniform_();
  return {levels.lt(chances).to(self.scalar_type())};
}

Tensors normal_of_tensors(const OpCall& call) {
  const auto operand = [&](const char* name) {
    return call[name].isTensor() ? call.tensor(name)
                                 : at::native::wrapped_scalar_tensor(call[name].toDouble());
  };
  if (const auto spread = operand("std"); !spread.is_complex()) {
    check_between(spread, INFINITY, "normal: no std may be negative or NaN.");
  }
  return {at::empty_like(operand("mean") + operand("std")).normal_() * operand("std") +
          operand("mean")};
}

Rule dropout(const OpCall& call) {
  const double keep = !call.has("train") || call.flag("train") ? 1 - probability(call) : 1;
  return Rule("*->*,*").keeps_memory_order().locally([keep](OpCall& local) {
    const auto input = local.tensor("input");
    const auto& sizes = global_sizes(local, "input");
    const auto [key, offset] = next_field(product(sizes));
    const auto [output, mask] = kernel_table().dropout(
        input.device(), input, held_region(local, "input"), sizes, key, offset, keep);
    local.finish({output, mask});
  });
}

}  // namespace

void refuse_generator(const OpCall& call) {
  TESSERA_CHECK(!call.has("generator"),
                "{}: a distributed tensor takes no generator, since its state may differ by rank. "
                "Use the default one, with torch::manual_seed, or a RandomStream.",
                call.schema().name());
}

void add_random_rules(RuleTable& rule) {
  rule("uniform", sampling(uniform));
  rule("normal_functional", sampling(normal));
  rule("log_normal", sampling(log_normal));
  rule("exponential", sampling(exponential));
  rule("cauchy", sampling(cauchy));
  rule("geometric", sampling(geometric));
  rule("random", [](const OpCall& call) {
    return (has_large_bounds(call) ? drawing(large_integers) : sampling(integers))(call);
  });
  rule("normal", [](const OpCall& call) {
    return (call.has("self") ? sampling(normal) : drawing(normal_of_tensors))(call);
  });
  rule("bernoulli", [](const OpCall& call) {
    return (call.has("p") && call["p"].isDouble() ? sampling(bernoulli)
                                                  : drawing(bernoulli_of_tensor))(call);
  });
  rule("rand_like",
       drawing([](const OpCall& call) { return Tensors{blank_like(call).uniform_()}; }));
  rule("randn_like",
       drawing([](const OpCall& call) { return Tensors{blank_like(call).normal_()}; }));
  rule("randint_like", drawing([](const OpCall& call) {
         const auto high =
             call["high"].isTensor() ? call.tensor("high").item<int64_t>() : call["high"].toInt();
         return Tensors{blank_like(call).random_(call.has("low") ? call["low"].toInt() : 0, high)};
       }));
  rule("native_dropout", dropout);
}

}  // namespace tessera::detail
