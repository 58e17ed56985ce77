#include <ATen/ops/empty.h>

#include <tessera/runtime/comm/backend.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

bool is_same_call(const Call& first, const Call& second) {
  const auto essence = [](const Call& call) {
    return std::tuple(call.kind, call.op, call.dtype, call.is_in_backward, call.uses_nccl,
                      call.bytes, call.tag);
  };
  return essence(first) == essence(second);
}

[[noreturn]] void fail_on_calls(std::span<const Call> calls, const Ranks& ranks, size_t other,
                                std::string_view detail) {
  const auto line = [&](size_t member) {
    const auto alike = std::ranges::count_if(
        calls, [&](const Call& call) { return is_same_call(call, calls[member]); });
    const bool has_company = alike > 1 && alike < std::ssize(calls);
    return fmt::format("\n  {}{}: {}", Activity::get().name({ranks[member]}),
                       has_company ? fmt::format(" (and {} more)", alike - 1) : "",
                       describe(calls[member]));
  };
  Activity::get().blame(
      fmt::format("ranks disagree on a collective{}:{}{}\nEvery rank must run the same ops on the "
                  "same distributed tensors.",
                  detail, line(0), line(other)));
}

}  // namespace

int64_t byte_size(const Message& message) {
  int64_t bytes = 0;
  for (const auto& piece : message) {
    bytes += piece.numel() * piece.element_size();
  }
  return bytes;
}

Completion Backend::all_gather_to_read(const Call& call, const Message& input, int64_t bytes,
                                       OutputsIn outputs_in) {
  return all_gather(call, input, outputs_in(at::empty({bytes}, at::kByte)));
}

void check_calls_agree(std::span<const Call> calls, const Membership& members) {
  const auto& ranks = members.ranks;
  uint64_t balance = calls[0].balance;
  for (size_t member = 1; member < calls.size(); ++member) {
    balance += calls[member].balance;
    if (!is_same_call(calls[0], calls[member])) {
      const bool look_alike = describe(calls[0]) == describe(calls[member]);
      fail_on_calls(calls, ranks, member,
                    look_alike ? ", whose tensors differ in shape, layout or name" : "");
    }
  }
  if (balance != 0) {
    fail_on_calls(calls, ranks, calls.size() - 1,
                  ", in which a rank expects another size than it is sent");
  }
  if (std::ranges::count(calls, calls[0].claims, &Call::claims) != std::ssize(calls)) {
    members.disputed->withLock(
        [&](auto& numbers) { numbers.insert(calls[members.index].sequence); });
  }
}

}  // namespace tessera::detail
