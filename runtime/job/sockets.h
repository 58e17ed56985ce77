#pragma once

#include <chrono>
#include <string>
#include <utility>

#include <poll.h>

namespace tessera::detail {

/// Owns a file descriptor, or none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

struct Endpoint {
  std::string address;
  int port = 0;
};

/// Listens on that address alone. Port 0 picks a free one.
Descriptor listen_on(const Endpoint& endpoint);
/// Tries once. Without a connection, `reason` says why.
Descriptor try_connect(const Endpoint& endpoint, std::string& reason);
Endpoint local_endpoint(const Descriptor& socket);
/// The first address of a network interface, or "".
std::string interface_address(const std::string& name);
std::string host_name();

}  // namespace tessera::detail
