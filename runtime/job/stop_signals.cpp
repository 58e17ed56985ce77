#include <atomic>
#include <cerrno>
#include <chrono>
#include <string_view>
#include <tuple>

#include <unistd.h>

#include <tessera/runtime/job/lifeline.h>
#include <tessera/runtime/job/stop_signals.h>

namespace tessera::detail {
namespace {

using SignalTime = std::chrono::steady_clock::time_point;

/// One Ctrl-C may come several times: from the terminal, and from each launcher that passes it on.
constexpr std::chrono::seconds kOneCtrlC{1};

std::atomic<int> last_signal = 0;
std::atomic<int> untaken_signal = 0;
std::atomic<SignalTime> first_ctrl_c;
std::atomic<bool> answers_ctrl_c = false;
std::atomic<bool> ends_on_repeat = false;

void answer_ctrl_c(std::string_view line) {
  if (answers_ctrl_c) {
    const int interrupted_error = errno;
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
    errno = interrupted_error;
  }
}

void note_signal(int number) {
  last_signal = untaken_signal = number;
  if (number != SIGINT) {
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  if (SignalTime first; first_ctrl_c.compare_exchange_strong(first, now)) {
    answer_ctrl_c("\nStopping. Press Ctrl-C again to end at once, and lose what is not saved.\n");
  } else if (ends_on_repeat && now - first >= kOneCtrlC) {
    answer_ctrl_c("\nerror: ended by a repeated Ctrl-C.\n");
    _exit(128 + SIGINT);
  }
}

}  // namespace

StopSignals::StopSignals(bool speaks) {
  last_signal = untaken_signal = 0;
  first_ctrl_c = SignalTime();
  answers_ctrl_c = speaks;
  // Under our launcher, only the launcher exits on a repeated Ctrl-C. Its ranks end with it, and
  // their own exits would hide its message.
  ends_on_repeat = Lifeline::inherited() < 0;
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU, SIGPIPE, SIGXFSZ}) {
    auto& previous = previous_[number];
    sigaction(number, nullptr, &previous);
    if (number == SIGINT || number == SIGTERM || previous.sa_handler == SIG_DFL) {
      // An empty handler, since the programs that this one starts would inherit SIG_IGN.
      std::signal(number, number == SIGPIPE || number == SIGXFSZ ? [](int) {} : note_signal);
    }
  }
}

StopSignals::~StopSignals() {
  for (const auto& [number, action] : previous_) {
    sigaction(number, &action, nullptr);
  }
}

int StopSignals::last() {
  return last_signal;
}

int StopSignals::take() {
  return untaken_signal.exchange(0);
}

}  // namespace tessera::detail
