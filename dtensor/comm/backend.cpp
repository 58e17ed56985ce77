#include <tessera/dtensor/comm/backend.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {

int64_t byte_size(const Message& message) {
  int64_t bytes = 0;
  for (const auto& piece : message) {
    bytes += piece.numel() * piece.element_size();
  }
  return bytes;
}

std::string describe(const Call& call) {
  const bool reduces = call.kind == Collective::AllReduce || call.kind == Collective::ReduceScatter;
  return fmt::format("{}{} of {} bytes of {} in {}", to_string(call.kind),
                     reduces ? fmt::format("({})", to_string(call.op)) : "", call.bytes,
                     c10::toString(call.dtype), call.origin.data());
}

void check_calls_agree(std::span<const Call> calls, const Ranks& ranks) {
  const auto visible = [](const Call& call) {
    return std::tuple(call.kind, call.op, call.dtype, call.bytes);
  };
  for (size_t member = 1; member < calls.size(); ++member) {
    const bool look_alike = visible(calls[0]) == visible(calls[member]);
    TESSERA_CHECK(look_alike && calls[0].tag == calls[member].tag,
                  "ranks disagree on a collective{}:\n  rank {}: {}\n  rank {}: {}\n"
                  "Every rank must run the same ops on the same distributed tensors.",
                  look_alike ? ", whose tensors differ in shape, layout or name" : "", ranks[0],
                  describe(calls[0]), ranks[member], describe(calls[member]));
  }
}

}  // namespace tessera::detail
