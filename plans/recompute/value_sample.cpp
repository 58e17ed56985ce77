#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/plans/recompute/value_sample.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

constexpr int64_t kSampledElements = 256;
/// Some kernels add in no fixed order, so two passes may differ by a few roundings.
constexpr double kTolerance = 1e-4;
constexpr double kToleranceInHalfPrecision = 2e-2;

}  // namespace

bool ValueSample::suits(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         (tensor.is_floating_point() || tensor.is_complex()) && tensor.element_size() > 1 &&
         tensor.numel() > 0;
}

ValueSample::ValueSample(const at::Tensor& tensor)
    : values_(sample_of(local_values(tensor), kSampledElements).clone()) {}

void ValueSample::check(const at::Tensor& again, at::ScalarType compute_dtype,
                        std::string_view user) const {
  const auto second = ValueSample(again).values_;
  if (values_.is_cpu() && values_.equal(second)) {
    return;
  }
  const auto problem = fmt::format(
      "{}: the second forward pass gives other values than the first, so the gradients would be "
      "wrong. Keep what the module changes in registered buffers, written in place, and not in C++ "
      "members or a generator of its own.",
      user);
  TESSERA_CHECK(values_.sizes() == second.sizes(), "{}", problem);
  const bool is_narrow =
      is_half_precision(compute_dtype) || is_half_precision(values_.scalar_type());
  const auto first = widened(values_);
  const auto size = first.abs().nan_to_num(0, 0, 0);
  const auto allowed = (size + size.mean()) * (is_narrow ? kToleranceInHalfPrecision : kTolerance);
  const auto agree =
      ((first - second).abs().le(allowed) | first.eq(second) | (first.isnan() & second.isnan()))
          .all();
  if (agree.is_cpu()) {
    TESSERA_CHECK(agree.item<bool>(), "{}", problem);
  } else {
    at::_assert_async(agree, problem);
  }
}

}  // namespace tessera::detail
