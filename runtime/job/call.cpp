#include <span>

#include <fmt/ranges.h>

#include <tessera/runtime/job/call.h>

namespace tessera::detail {

std::string describe(const Call& call) {
  const bool reduces = call.kind == Collective::AllReduce || call.kind == Collective::ReduceScatter;
  const auto shown = std::span(call.sizes).first(std::min<size_t>(call.dims, call.sizes.size()));
  return fmt::format(
      "{}{} of {} bytes of {} [{}{}]{}{}{} in {}{}", to_string(call.kind),
      reduces ? fmt::format("({})", to_string(call.op)) : "", call.bytes, c10::toString(call.dtype),
      fmt::join(shown, ", "), std::ssize(shown) < call.dims ? ", ..." : "",
      call.uses_nccl ? " on the GPU" : "", call.axis[0] != '\0' ? " along " : "", call.axis.data(),
      call.origin.data(), call.is_in_backward ? ", during backward" : "");
}

}  // namespace tessera::detail
