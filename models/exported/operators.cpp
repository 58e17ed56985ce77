#include <cmath>
#include <map>

#include <tessera/models/exported/formula.h>
#include <tessera/models/exported/operators.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

namespace tessera::detail::pt2 {
namespace {

using Numbers = c10::ArrayRef<c10::IValue>;

/// Many of ATen's private ops trust their arguments, so only these are let in, by how they start.
constexpr std::string_view kAllowedPrivate =
    "__ _adaptive_avg_pool _assert_ _cdist_forward _embedding_bag _fft_ _is_all_true _is_any_true "
    "_local_scalar_dense _log_softmax _native_batch_norm_legit _prelu_kernel _safe_softmax "
    "_scaled_dot_product_flash_attention_for_cpu _softmax _to_copy _unique _upsample_ _weight_norm";
/// Ops that reach files or raw memory, that change autograd's state, or that trust indices and
/// layouts which only another op should have made.
constexpr std::string_view kRefusedParts =
    "file backward sparse mkldnn cudnn miopen fbgemm quantiz nested resize pin_memory "
    "record_stream retain_grad requires_grad unpool";

bool is_allowed(const std::string& name) {
  static const auto allowed = split(kAllowedPrivate);
  static const auto refused = split(kRefusedParts);
  const auto starts = [&](const std::string& start) { return name.starts_with(start); };
  const auto has = [&](const std::string& part) { return name.find(part) != std::string::npos; };
  return (!name.starts_with('_') || std::ranges::any_of(allowed, starts)) &&
         std::ranges::none_of(refused, has) && name != "set" && !name.starts_with("set_");
}

double real_of(const c10::IValue& number) {
  return number.toScalar().toDouble();
}

int64_t whole_of(double number) {
  TESSERA_CHECK(std::abs(number) < 9e18, "an exported model computes a size of {}.", number);
  return static_cast<int64_t>(number);
}

NumberFunction arithmetic(std::string_view op, c10::IValue (*on_reals)(double, double)) {
  return {2, [op, on_reals](Numbers numbers) -> c10::IValue {
            auto real = on_reals(real_of(numbers[0]), real_of(numbers[1]));
            if (numbers[0].isDouble() || numbers[1].isDouble()) {
              return real;
            }
            const int64_t left = numbers[0].toScalar().toLong();
            const int64_t right = numbers[1].toScalar().toLong();
            const auto value = apply_to_integers(op, left, right);
            TESSERA_CHECK(value, "an exported model computes the size {} {} {}.", left, op, right);
            return real.isBool() ? c10::IValue(value.value() != 0) : c10::IValue(value.value());
          }};
}

template <typename Function>
c10::IValue on_reals(double left, double right) {
  return Function()(left, right);
}

NumberFunction rounding(double (*round)(double)) {
  return {1, [round](Numbers numbers) {
            return numbers[0].isInt() ? numbers[0]
                                      : c10::IValue(whole_of(round(real_of(numbers[0]))));
          }};
}

c10::IValue floor_quotient(double left, double right) {
  return std::floor(left / right);
}

c10::IValue floor_remainder(double left, double right) {
  return left - right * std::floor(left / right);
}

c10::IValue power(Numbers numbers) {
  const double value = std::pow(real_of(numbers[0]), real_of(numbers[1]));
  const bool is_whole = numbers[0].isInt() && numbers[1].isInt() && numbers[1].toInt() >= 0;
  return is_whole ? c10::IValue(whole_of(value)) : c10::IValue(value);
}

template <typename Function>
c10::IValue on_bits(Numbers numbers) {
  const int64_t bits = Function()(numbers[0].toScalar().toLong(), numbers[1].toScalar().toLong());
  return numbers[0].isBool() && numbers[1].isBool() ? c10::IValue(bits != 0) : c10::IValue(bits);
}

std::map<std::string, NumberFunction> number_functions() {
  const auto subtract = arithmetic("-", on_reals<std::minus<>>);
  const auto truncate = rounding([](double value) { return std::trunc(value); });
  const NumberFunction root{1, [](Numbers given) { return std::sqrt(real_of(given[0])); }};
  const auto is_less = [](Numbers given) { return real_of(given[0]) < real_of(given[1]); };
  return {
      {"_operator.add", arithmetic("+", on_reals<std::plus<>>)},
      {"_operator.sub", subtract},
      {"_operator.mul", arithmetic("*", on_reals<std::multiplies<>>)},
      {"_operator.floordiv", arithmetic("//", floor_quotient)},
      {"_operator.mod", arithmetic("%", floor_remainder)},
      {"_operator.eq", arithmetic("==", on_reals<std::equal_to<>>)},
      {"_operator.ne", arithmetic("!=", on_reals<std::not_equal_to<>>)},
      {"_operator.lt", arithmetic("<", on_reals<std::less<>>)},
      {"_operator.le", arithmetic("<=", on_reals<std::less_equal<>>)},
      {"_operator.gt", arithmetic(">", on_reals<std::greater<>>)},
      {"_operator.ge", arithmetic(">=", on_reals<std::greater_equal<>>)},
      {"_operator.truediv",
       {2, [](Numbers given) { return real_of(given[0]) / real_of(given[1]); }}},
      {"_operator.pow", {2, power}},
      {"_operator.and_", {2, on_bits<std::bit_and<>>}},
      {"_operator.or_", {2, on_bits<std::bit_or<>>}},
      {"_operator.pos", {1, [](Numbers given) { return given[0]; }}},
      {"_operator.neg",
       {1, [subtract](Numbers given) { return subtract.run({int64_t{0}, given[0]}); }}},
      {"math.trunc", truncate},
      {"math.floor", rounding([](double value) { return std::floor(value); })},
      {"math.ceil", rounding([](double value) { return std::ceil(value); })},
      {"builtins.round", rounding([](double value) { return std::nearbyint(value); })},
      {"torch.sym_int", truncate},
      {"torch.sym_float", {1, [](Numbers given) { return real_of(given[0]); }}},
      {"torch.sym_sqrt", root},
      {"torch._sym_sqrt", root},
      {"torch.sym_not", {1, [](Numbers given) { return real_of(given[0]) == 0; }}},
      {"torch.sym_ite", {3, [](Numbers given) { return given[real_of(given[0]) != 0 ? 1 : 2]; }}},
      {"torch.sym_max", {2, [=](Numbers given) { return given[is_less(given) ? 1 : 0]; }}},
      {"torch.sym_min", {2, [=](Numbers given) { return given[is_less(given) ? 0 : 1]; }}},
  };
}

}  // namespace

std::optional<c10::OperatorHandle> find_tensor_op(const std::string& target) {
  constexpr std::string_view kPrefix = "torch.ops.aten.";
  if (!target.starts_with(kPrefix)) {
    return std::nullopt;
  }
  auto parts = split(std::string_view(target).substr(kPrefix.size()), '.');
  TESSERA_CHECK(parts.size() == 2, "the op {:.200} is unknown.", target);
  // Strides here may differ from those at the export, as they do once dropout is off.
  if ((parts[0] == "view" || parts[0] == "_unsafe_view") && parts[1] == "default") {
    parts[0] = "reshape";
  }
  const auto op = c10::Dispatcher::singleton().findSchema(
      {"aten::" + parts[0], parts[1] == "default" ? "" : parts[1]});
  TESSERA_CHECK(op, "the op {:.200} is unknown to this LibTorch.", target);
  TESSERA_CHECK(is_allowed(parts[0]),
                "the op {} is not allowed. A model may only compute on dense tensors, and never "
                "touch a file or raw memory.",
                target);
  return op;
}

std::optional<NumberFunction> find_number_function(const std::string& target) {
  static const auto functions = number_functions();
  const auto found = functions.find(target);
  return found != functions.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace tessera::detail::pt2
