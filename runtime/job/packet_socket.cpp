#include <array>
#include <cstring>
#include <optional>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <tessera/runtime/job/packet_socket.h>

namespace tessera::detail {
namespace {

using FrameLength = uint32_t;

constexpr FrameLength kLongestPacket = FrameLength{1} << 30;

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

PacketSocket::PacketSocket(Descriptor socket) : socket_(std::move(socket)) {
  const int enabled = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof(enabled));
}

void PacketSocket::send(const Packet& packet) {
  std::string fields;
  for (const auto& field : packet) {
    append_frame(fields, field);
  }
  append_frame(outgoing_, fields);
  flush();
}

// A failed write does not close the link: the other end's last words may still be unread.
void PacketSocket::flush() {
  while (!outgoing_.empty()) {
    const auto sent =
        ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent <= 0) {
      return;
    }
    outgoing_.erase(0, sent);
  }
  // Frees the buffer, or the hub would keep room for its largest packet in each rank's socket.
  outgoing_.shrink_to_fit();
}

std::vector<Packet> PacketSocket::pump() {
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

pollfd PacketSocket::events() const {
  return {.fd = is_open_ ? socket_.get() : -1,
          .events = static_cast<short>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT)};
}

}  // namespace tessera::detail
