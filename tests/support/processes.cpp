#include "support/processes.h"

#include <thread>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <tessera/runtime/job/sockets.h>

namespace tessera::testing {

Processes::~Processes() {
  for (const pid_t process : running_) {
    kill(process, SIGKILL);
    waitpid(process, nullptr, 0);
  }
}

pid_t Processes::start(const std::string& command) {
  const std::string line = "exec env " + command;
  const pid_t process = fork();
  if (process == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (chdir(folder.path.c_str()) == 0) {
      const int log = open("log", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
      dup2(log, STDOUT_FILENO);
      dup2(log, STDERR_FILENO);
      dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      execl("/bin/sh", "sh", "-c", line.c_str(), nullptr);
    }
    _exit(127);
  }
  REQUIRE(process > 0);
  return running_.emplace_back(process);
}

std::vector<pid_t> Processes::start_by_hand(int size, const std::string& command, int absent) {
  const int port = free_port();
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (rank != absent) {
      ranks.push_back(
          start(fmt::format("RANK={} WORLD_SIZE={} MASTER_ADDR=127.0.0.1 MASTER_PORT={} {}", rank,
                            size, port, command)));
    }
  }
  return ranks;
}

int Processes::wait(pid_t process) {
  int status = 0;
  wait_until([&] { return waitpid(process, &status, WNOHANG) == process; });
  running_.remove(process);
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

void Processes::run(const std::string& command) {
  const int status = wait(start(command));
  REQUIRE_MESSAGE(status == 0, command, "\n", log());
}

void Processes::wait_until(const std::function<bool()>& condition) const {
  using namespace std::chrono_literals;
  // Well below the timeout of a job that must not need it, and far above any healthy run.
  const auto deadline = std::chrono::steady_clock::now() + 200s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      FAIL("it did not happen. The log:\n", log());
    }
    std::this_thread::sleep_for(10ms);
  }
}

std::vector<pid_t> Processes::ready_ranks(int size) const {
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < size; ++rank) {
    const auto path = folder / fmt::format("ready-{}", rank);
    wait_until([&] { return exists(path) || count_in(log(), "error: ") > 0; });
    REQUIRE_MESSAGE(exists(path), log());
    ranks.push_back(std::stoi(read_file(path)));
  }
  return ranks;
}

std::string Processes::log() const {
  return exists(folder / "log") ? read_file(folder / "log") : "";
}

void Processes::assert_error(const Words& parts, const Words& absent, int times) const {
  const auto text = log();
  INFO(text);
  CHECK(count_in(text, "error: ") == times);
  CHECK(count_in(text, "frame #") == 0);
  for (const auto& part : parts) {
    CHECK_MESSAGE(count_in(text, part) > 0, part);
  }
  for (const auto& part : absent) {
    CHECK_MESSAGE(count_in(text, part) == 0, part);
  }
}

int free_port() {
  return detail::local_endpoint(detail::listen_on({"127.0.0.1"})).port;
}

bool is_running(pid_t process) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
  std::error_code gone;
  // The first thread can be a zombie while others still hold the process's sockets.
  const auto threads =
      std::distance(fs::directory_iterator(fmt::format("/proc/{}/task", process), gone), {});
  return !status.empty() && (status.find(") Z ") == std::string::npos || threads > 1);
}

int64_t count_in(std::string_view text, std::string_view part) {
  int64_t count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

std::string rank_here(int64_t rank) {
  return fmt::format("rank {} on {}", rank, detail::host_name());
}

}  // namespace tessera::testing
