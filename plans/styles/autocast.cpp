#include <ATen/autocast_mode.h>

#include <tessera/plans/autocast.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/narrow_sums.h>

namespace tessera {

Autocast::Autocast(c10::Device device, c10::ScalarType dtype)
    : device_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(device_)),
      previous_(at::autocast::get_autocast_dtype(device_)),
      narrow_sums_(detail::narrow_sum_dtype, dtype) {
  TESSERA_CHECK(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
                "Autocast: the dtype must be Float, BFloat16 or Half, not {}.",
                c10::toString(dtype));
  at::autocast::set_autocast_enabled(device_, dtype != at::kFloat);
  at::autocast::set_autocast_dtype(device_, dtype == at::kFloat ? previous_ : dtype);
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  // Cached casts of weights would be stale after the next optimizer step.
  if (at::autocast::decrement_nesting() == 0) {
    at::autocast::clear_cache();
  }
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, previous_);
}

c10::ScalarType Autocast::current(c10::Device device) {
  return at::autocast::is_autocast_enabled(device.type())
             ? at::autocast::get_autocast_dtype(device.type())
             : at::kFloat;
}

}  // namespace tessera
