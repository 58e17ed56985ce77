#pragma once

#include <vector>

#include <poll.h>

#include <tessera/runtime/job/sockets.h>

namespace tessera::detail {

using Packet = std::vector<std::string>;

/// A connection that carries packets and never blocks, whatever the other end does.
class PacketSocket {
 public:
  explicit PacketSocket(Descriptor socket);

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
