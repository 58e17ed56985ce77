#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {

std::string failure_of(const std::function<void()>& action) {
  try {
    action();
    return {};
  } catch (const std::exception& error) {
    return message_of(error);
  }
}

void fail_everywhere(const std::string& cause) {
  throw SharedError(failure_of([&] { Activity::get().blame(cause); }), nullptr);
}

std::string together(const World& world, std::string_view purpose,
                     const std::function<std::string()>& action) {
  std::string result;
  const auto failure = failure_of([&] { result = action(); });
  const auto outcomes =
      everyone_in(world).exchange(purpose, failure.empty() ? "+" + result : "-" + failure);
  for (int64_t rank = 0; rank < world.size(); ++rank) {
    if (const auto text = outcomes[rank].substr(1); outcomes[rank].starts_with('-')) {
      fail_everywhere(rank == 0 ? text : fmt::format("{}: {}", Activity::get().name({rank}), text));
    }
  }
  for (int64_t rank = 0; rank < world.size(); ++rank) {
    if (outcomes[rank] != outcomes[0]) {
      fail_everywhere(fmt::format("cannot {}: rank 0 has {}, but rank {} has {}.", purpose,
                                  outcomes[0].substr(1), rank, outcomes[rank].substr(1)));
    }
  }
  return result;
}

void on_first_rank(const World& world, std::string_view purpose,
                   const std::function<void()>& action) {
  together(world, purpose, [&] {
    if (world.rank() == 0) {
      action();
    }
    return "";
  });
}

}  // namespace tessera::detail
