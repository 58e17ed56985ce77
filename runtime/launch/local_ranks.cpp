#include <array>
#include <charconv>
#include <cstring>

#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tessera/runtime/job/diagnosis.h>
#include <tessera/runtime/launch/local_ranks.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;
using Strings = std::vector<std::string>;

std::vector<char*> pointers_to(Strings& strings) {
  std::vector<char*> pointers;
  for (auto& text : strings) {
    pointers.push_back(text.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

Strings with_inherited(Strings variables) {
  const Strings own = variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view inherited(*entry);
    const auto name = inherited.substr(0, inherited.find('=') + 1);
    if (std::ranges::none_of(own, [&](const auto& text) { return text.starts_with(name); })) {
      variables.emplace_back(inherited);
    }
  }
  return variables;
}

pid_t spawn(Strings command, Strings environment, int inherited) {
  const auto arguments = pointers_to(command);
  const auto variables = pointers_to(environment);
  // The pipe closes on exec, so anything that comes through it is the reason why exec failed.
  std::array<int, 2> pipe{};
  TESSERA_CHECK(pipe2(pipe.data(), O_CLOEXEC) == 0, "cannot start a rank: {}",
                c10::utils::str_error(errno));
  const pid_t parent = getpid();
  const pid_t child = fork();
  int error = errno;
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    fcntl(inherited, F_SETFD, 0);
    if (getppid() == parent) {
      execvpe(arguments[0], arguments.data(), variables.data());
    }
    error = errno;
    _exit(write(pipe[1], &error, sizeof(error)) < 0 ? 126 : 127);
  }
  close(pipe[1]);
  const bool started = child > 0 && TEMP_FAILURE_RETRY(read(pipe[0], &error, sizeof(error))) == 0;
  close(pipe[0]);
  if (!started && child > 0) {
    waitpid(child, nullptr, 0);
  }
  TESSERA_CHECK(started, "cannot run \"{}\": {}", command[0], c10::utils::str_error(error));
  return child;
}

/// The exit status that a reported cause names, if any. A rank reports it as it starts to exit, and
/// may be killed before it has finished.
std::optional<int> status_told_in(std::string_view cause) {
  cause.remove_prefix(std::min(cause.find(": "), cause.size()));
  const auto opening = fmt::format(": {}", kExitedWith);
  int status = 0;
  if (cause.starts_with(opening)) {
    std::from_chars(cause.data() + opening.size(), cause.data() + cause.size(), status);
  }
  return status > 0 && status < 256 ? std::optional(status) : std::nullopt;
}

}  // namespace

LocalRanks::~LocalRanks() {
  signal_all(SIGKILL);
  for (const auto& [rank, process] : running_) {
    waitpid(process, nullptr, 0);
  }
}

void LocalRanks::start(int rank, const Strings& command, Strings variables) {
  variables.push_back(lifeline_.variable());
  running_.emplace(rank, spawn(command, with_inherited(variables), lifeline_.ranks_end()));
}

void LocalRanks::signal_all(int number) const {
  for (const auto& [rank, process] : running_) {
    kill(process, number);
  }
}

void LocalRanks::poll() {
  std::erase_if(running_, [&](const auto& entry) {
    const auto [rank, process] = entry;
    int status = 0;
    if (waitpid(process, &status, WNOHANG) == 0) {
      return false;
    }
    if (WIFSIGNALED(status)) {
      const int number = WTERMSIG(status);
      bad_exits_.push_back(
          {rank, 128 + number, fmt::format("killed by signal {} ({})", number, strsignal(number))});
    } else if (const int code = WEXITSTATUS(status); code != 0) {
      bad_exits_.push_back({rank, code, fmt::format("{}{}", kExitedWith, code)});
    }
    return true;
  });
  // Reports are read after the exits, so that no rank's exit is seen without its error message.
  if (const auto cause = lifeline_.receive(any_running() ? 10ms : 0ms); !reported_) {
    reported_ = cause;
  }
}

std::optional<LaunchFailure> LocalRanks::failure() const {
  if (const auto status = reported_ ? status_told_in(*reported_) : std::nullopt) {
    return {{*status, *reported_}};
  }
  for (const auto& [rank, status, description] : bad_exits_) {
    const auto name = fmt::format("rank {} on {}: ", rank, host_name());
    if (!reported_) {
      return {{status, name + description + "."}};
    }
    if (std::string cause = *reported_; cause.starts_with(name)) {
      if (cause.compare(name.size(), kVanished.size(), kVanished) == 0) {
        cause.replace(name.size(), kVanished.size(), description);
      }
      return {{status, cause}};
    }
  }
  return reported_ ? std::optional<LaunchFailure>({1, *reported_}) : std::nullopt;
}

}  // namespace tessera::detail
