#pragma once

#include <chrono>
#include <csignal>
#include <string>
#include <utility>
#include <vector>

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

/// Threads started while this lives take no signals. So the program's handlers run on its own
/// threads, and a write to a closed socket, which Gloo and libuv do not guard, cannot kill it.
class SignalBlock {
 public:
  SignalBlock();
  ~SignalBlock();
  SignalBlock(const SignalBlock&) = delete;
  SignalBlock& operator=(const SignalBlock&) = delete;

 private:
  sigset_t previous_;
};

using Packet = std::vector<std::string>;

/// A connection that carries packets and never blocks, whatever the other end does.
class Link {
 public:
  explicit Link(Descriptor socket);

  void send(const Packet& packet);
  /// Sends what was waiting, and returns what has arrived.
  std::vector<Packet> pump();
  /// False once the other end has closed, or has sent something that is not a packet.
  bool is_open() const { return is_open_; }
  pollfd events() const;

 private:
  void flush();

  Descriptor socket_;
  std::string outgoing_;
  std::string incoming_;
  bool is_open_ = true;
};

}  // namespace tessera::detail
