#include <array>
#include <cstring>
#include <memory>

#include <c10/util/error.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <tessera/runtime/job/sockets.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;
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
    const int enabled = 1;
    setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof(enabled));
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

}  // namespace tessera::detail
