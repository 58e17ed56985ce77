#include <array>

#include <c10/util/error.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <tessera/runtime/job/lifeline.h>
#include <tessera/runtime/job/rank_variables.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

constexpr const char* kLifelineVariable = "TESSERA_LAUNCHER";
constexpr size_t kLongestCause = 32768;

/// Names a descriptor by number and inode, since a wrapper script may have closed it and the number
/// been used again.
std::string identify_descriptor(int number) {
  struct stat status{};
  return fstat(number, &status) == 0 ? fmt::format("{}:{}", number, status.st_ino) : "closed";
}

}  // namespace

Lifeline::Lifeline() {
  std::array<int, 2> ends{};
  TESSERA_CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0,
                "cannot start ranks: {}", c10::utils::str_error(errno));
  launcher_end_ = Descriptor(ends[0]);
  ranks_end_ = Descriptor(ends[1]);
}

std::string Lifeline::variable() const {
  return fmt::format("{}={}", kLifelineVariable, identify_descriptor(ranks_end()));
}

std::optional<std::string> Lifeline::receive(std::chrono::milliseconds wait) const {
  pollfd readable{.fd = launcher_end_.get(), .events = POLLIN};
  if (poll(&readable, 1, static_cast<int>(wait.count())) <= 0) {
    return std::nullopt;
  }
  std::string cause(kLongestCause, '\0');
  cause.resize(std::max<ssize_t>(recv(readable.fd, cause.data(), cause.size(), MSG_DONTWAIT), 0));
  return cause.empty() ? std::nullopt : std::optional(cause);
}

int Lifeline::inherited() {
  const auto text = environment_variable(kLifelineVariable);
  const auto number = static_cast<int>(std::strtol(text.c_str(), nullptr, 10));
  return text == identify_descriptor(number) ? number : -1;
}

bool Lifeline::send(const std::string& cause) {
  const int socket = inherited();
  if (socket >= 0) {
    ::send(socket, cause.data(), std::min(cause.size(), kLongestCause),
           MSG_NOSIGNAL | MSG_DONTWAIT);
  }
  return socket >= 0;
}

}  // namespace tessera::detail
