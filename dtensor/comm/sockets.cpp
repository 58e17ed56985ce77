#include <array>
#include <cstring>
#include <memory>

#include <c10/util/error.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <tessera/dtensor/comm/sockets.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;
using FrameLength = uint32_t;

constexpr FrameLength kLongestPacket = FrameLength{1} << 30;

Addresses resolve(const Endpoint& endpoint, std::string& reason) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status =
      getaddrinfo(endpoint.address.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found);
  reason = status == 0 ? "" : gai_strerror(status);
  return {found, freeaddrinfo};
}

Endpoint to_endpoint(const void* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(static_cast<const sockaddr*>(address), sizeof(sockaddr_in6), host.data(), host.size(),
              port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), static_cast<int>(std::strtol(port.data(), nullptr, 10))};
}

Descriptor open_socket(const addrinfo& address) {
  return Descriptor(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

void enable_option(const Descriptor& socket, int level, int option) {
  const int enabled = 1;
  setsockopt(socket.get(), level, option, &enabled, sizeof(enabled));
}

/// Returns 0, or an errno.
int connect_briefly(const Descriptor& socket, const addrinfo& address) {
  if (connect(socket.get(), address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS) {
    return errno;
  }
  pollfd writable{.fd = socket.get(), .events = POLLOUT};
  if (poll(&writable, 1, 1500) <= 0) {
    return ETIMEDOUT;
  }
  int error = 0;
  socklen_t length = sizeof(error);
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  // TCP lets a socket that happens to get the port it is calling connect to itself.
  const auto own = local_endpoint(socket);
  const auto other = to_endpoint(address.ai_addr);
  return own.address == other.address && own.port == other.port ? ECONNREFUSED : error;
}

void append_frame(std::string& bytes, std::string_view content) {
  const auto length = static_cast<FrameLength>(content.size());
  bytes.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(content);
}

/// Takes one frame off the front of `bytes`, if all of it is there.
std::optional<std::string_view> take_frame(std::string_view& bytes) {
  FrameLength length = 0;
  if (bytes.size() < sizeof(length)) {
    return std::nullopt;
  }
  std::memcpy(&length, bytes.data(), sizeof(length));
  if (bytes.size() - sizeof(length) < length) {
    return std::nullopt;
  }
  const auto content = bytes.substr(sizeof(length), length);
  bytes.remove_prefix(sizeof(length) + length);
  return content;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) {
    close(number_);
  }
}

Descriptor listen_on(const Endpoint& endpoint) {
  std::string reason;
  const auto addresses = resolve(endpoint, reason);
  for (const auto* address = addresses.get(); address != nullptr; address = address->ai_next) {
    auto socket = open_socket(*address);
    enable_option(socket, SOL_SOCKET, SO_REUSEADDR);
    if (bind(socket.get(), address->ai_addr, address->ai_addrlen) == 0 &&
        listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    const int error = errno;
    reason = c10::utils::str_error(error);
    // Another job has this port, and a name's next address would only hide that.
    if (error == EADDRINUSE) {
      break;
    }
  }
  fail("cannot listen on {}:{}: {}", endpoint.address, endpoint.port, reason);
}

Descriptor try_connect(const Endpoint& endpoint, std::string& reason) {
  const auto addresses = resolve(endpoint, reason);
  for (const auto* address = addresses.get(); address != nullptr; address = address->ai_next) {
    auto socket = open_socket(*address);
    const int error = connect_briefly(socket, *address);
    if (error == 0) {
      return socket;
    }
    reason = c10::utils::str_error(error);
  }
  return Descriptor();
}

Endpoint local_endpoint(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof(address);
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length);
  return to_endpoint(&address);
}

std::string interface_address(const std::string& name) {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const auto* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const auto* address = entry->ifa_addr;
    if (entry->ifa_name == name && address != nullptr &&
        (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
      return to_endpoint(address).address;
    }
  }
  return "";
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

SignalBlock::SignalBlock() {
  sigset_t blocked;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    sigdelset(&blocked, fault);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
}

SignalBlock::~SignalBlock() {
  pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
}

Link::Link(Descriptor socket) : socket_(std::move(socket)) {
  enable_option(socket_, IPPROTO_TCP, TCP_NODELAY);
}

void Link::send(const Packet& packet) {
  std::string fields;
  for (const auto& field : packet) {
    append_frame(fields, field);
  }
  append_frame(outgoing_, fields);
  flush();
}

// A failed write does not close the link: the other end's last words may still be unread.
void Link::flush() {
  while (!outgoing_.empty()) {
    const auto sent =
        ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent <= 0) {
      return;
    }
    outgoing_.erase(0, sent);
  }
}

std::vector<Packet> Link::pump() {
  flush();
  std::array<char, 16384> chunk;
  while (is_open_) {
    const auto count = recv(socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      break;
    }
    incoming_.append(chunk.data(), std::max<ssize_t>(count, 0));
    is_open_ = count > 0 && incoming_.size() < kLongestPacket;
  }
  std::vector<Packet> packets;
  std::string_view rest = incoming_;
  while (auto fields = take_frame(rest)) {
    Packet packet;
    while (const auto field = take_frame(*fields)) {
      packet.emplace_back(*field);
    }
    if (packet.empty() || !fields->empty()) {
      is_open_ = false;
      break;
    }
    packets.push_back(std::move(packet));
  }
  incoming_.erase(0, incoming_.size() - rest.size());
  return packets;
}

pollfd Link::events() const {
  return {.fd = is_open_ ? socket_.get() : -1,
          .events = static_cast<short>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT)};
}

}  // namespace tessera::detail
